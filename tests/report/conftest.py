import itertools
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.results.record import Standing
from harness.results.run import Run
from harness.results.store import Store, read_results

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def tab():
    """One for a file of tests, since a new one costs more than most; and what went wrong."""
    absent = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
    try:
        from benchmarks.browser import chromium, find_chromium
    except ImportError as error:
        absent(f"the browser tests need the dev extra: {error}")
    if not find_chromium():
        absent("there is no chromium on the PATH")
    with chromium() as browser:
        page, problems = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent.url))
        yield page, problems


@pytest.fixture(scope="module")
def nights(tab, tmp_path_factory, warm_python):
    """`after` is real: a row with new failures, and a killed one. `before` is a mended copy."""
    home = tmp_path_factory.mktemp("nights")
    shutil.copytree(Path(__file__).with_name("project"), home, dirs_exist_ok=True)
    for row, status in (("stable", 1), ("newest", -signal.SIGKILL)):
        flags = [f"--dist-results=after/{row}", f"--dist-row={row}", "--dist-ledger=ledger.toml"]
        done = subprocess.run(
            [warm_python, "-m", "pytest", "-p", "pytest_shardcheck", "training.py", *flags],
            cwd=home,
            env=os.environ | {"ROW": row, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stdout + done.stderr
    before = Store(home / "before", Run(id="run-0"))
    for record in read_results(home / "after" / "stable"):
        is_new = record.outcome is Standing.DIVERGES and not record.known
        before.put(replace(record, outcome=Standing.AGREES, measures=()) if is_new else record)
    return home


@pytest.fixture
def report(tab, tmp_path):
    """Opens the report of a folder or of some records. It must raise nothing and load nothing."""
    page, problems = tab
    problems.clear()
    numbers = itertools.count()

    def stored(results, name):
        if isinstance(results, Path):
            return str(results)
        store = Store(tmp_path / name, Run(id=f"run-{name}"))
        for record in results:
            store.put(record)
        return str(tmp_path / name)

    def open_page(results, since=None, width=1280, status=0):
        file = tmp_path / f"report-{next(numbers)}.html"  # or the browser would reload the last
        flags = ["--since", stored(since, "earlier")] if since else []
        assert main(["report", stored(results, "later"), *flags, "-o", str(file)]) == status
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri())
        return page

    yield open_page
    assert not problems


@pytest.fixture
def format_1():
    return ROOT / "tests" / "results" / "format_1"


@pytest.fixture
def diverging(format_1):
    """A real result for tests to edit: a gradient that is halved at step 9."""
    return next(record for record in read_results(format_1) if "colossalai-zero" in record.id)


@pytest.fixture
def read():
    """Clicks the first result with these words, and gives its panel once that is filled."""

    def click(page, words):
        page.locator(".entry", has_text=words).first.click()
        page.wait_for_selector("#case >> text=Where and when it ran")
        return page.locator("#case")

    return click
