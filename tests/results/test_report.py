import html
import os
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.cli.main import main
from harness.judge.verdict import Measure
from harness.results.run import Run
from harness.results.store import Store, read_results

MARKUP = '</script><img src=x onerror="document.title=1"><!-- $data'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def page(tmp_path):
    stored = read_results(Path(__file__).with_name("format_1"))
    (real,) = (record for record in stored if "colossalai-zero" in record.id)
    store = Store(tmp_path, Run(id="run-1"))
    measures = (Measure("gradient", MARKUP[:30], 1, 3, 1), Measure("gradient", "b", 2, 1, 9))
    case = real.case | {"model": MARKUP, "engine": MARKUP}
    store.put(real)
    store.put(replace(real, id=MARKUP, message=MARKUP, case=case, measures=measures))
    assert main(["report", str(tmp_path)]) == 0
    return tmp_path / "report.html"


def test_the_page_needs_nothing_else_and_holds_no_markup_of_a_users(page):
    text = page.read_text(encoding="utf-8")
    assert "<img" not in text
    assert text.count("</script>") == 2
    assert not re.search(r"""(src|href)=["']|url\(|@import""", text)


def test_a_full_disk_leaves_the_page_that_was_there(page):
    before = page.read_bytes(), set(page.parent.iterdir())
    done = subprocess.run(
        [sys.executable, "-B", "-m", "harness", "report", page.parent],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (
        2,
        f"shardcheck: {page} cannot be written: File too large\n",
    )
    assert (page.read_bytes(), set(page.parent.iterdir())) == before


def test_diff_and_report_import_no_torch(page):
    script = """
import sys
from harness.cli.main import main
print(main(["report", "."]), main(["diff", ".", "."]), "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=page.parent, timeout=120)
    assert output.endswith(b"0 0 False\n")


@pytest.mark.skipif(not BROWSER, reason="there is no chromium on the PATH")
def test_a_browser_shows_the_grid_and_the_plot_with_names_as_text(page, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [BROWSER, *flags, "--virtual-time-budget=5000", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert dom.count('<button class="mark bad"') == 2
    assert f"<pre>{html.escape(MARKUP, quote=False)}" in dom
    assert "b, step 2: error 1, bound 9" in dom
    assert "<title>shardcheck report</title>" in dom
