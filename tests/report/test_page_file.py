import re
import resource
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.cli.main import main
from harness.results.run import Run
from harness.results.store import Store


@pytest.fixture
def page(tmp_path, diverging):
    markup = "</script><img src=x><!-- $data"
    Store(tmp_path, Run(id="run-1")).put(
        replace(diverging, id=markup, known="gemini-lost-masters: it")
    )
    assert main(["report", str(tmp_path)]) == 0
    return tmp_path / "report.html"


def test_the_page_needs_nothing_else_and_holds_no_markup_of_a_users(page):
    text = page.read_text(encoding="utf-8")
    assert "<img" not in text
    assert text.count("</script>") == text.count("<script")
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
