"""The example library, through its nights, a regression, and the bisection that is printed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.results.store import read_results

pytestmark = pytest.mark.usefixtures("warm_start")

ROOT = Path(__file__).parents[2]


def commit(message, file="README", old="", new="more"):
    path = Path(file)
    text = path.read_text() if path.exists() else ""
    assert old in text
    path.write_text(text.replace(old, new, 1))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["add", "."], ["commit", "-qm", message]):
        subprocess.run([*git, *words], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (folder := tmp_path / "my library").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".gitignore").write_text("__pycache__/\nresults/\n")
    return folder


def test_two_nights_and_the_printed_bisection(repository, shardcheck):
    shutil.copytree(ROOT / "examples" / "tinyshard", repository, dirs_exist_ok=True)
    good = commit("all is well")
    status, output = shardcheck("nightly --rows here")
    assert status == 0
    assert "no regression: 5 new" in output
    (stored,) = (r for r in read_results(Path(".nightly/latest")) if "test_one_step" in r.id)
    assert (stored.commit, stored.uncommitted) == (good, False)
    assert {measure.tensor.split()[0] for measure in stored.measures} >= {"0.weight", "2.bias"}

    culprit = commit("simplify", "tinyshard/zero.py", "(gradient) / self.ranks", "(gradient)")
    bad = commit("say more")
    status, output = shardcheck("nightly --rows here")
    assert status == 1
    assert "2.00x the truth" in Path(".nightly/latest/report.html").read_text()
    hints = output.partition("test_one_step [here]")[2]
    assert "repeat: pytest tests/test_zero.py::test_one_step" in hints
    line = re.search("bisect: shardcheck (.*)", hints)[1]
    assert f"--repo . --good {good[:12]} --bad {bad[:12]} -- pytest tests/" in line

    status, output = shardcheck(line)
    assert status == 0
    assert output.endswith(f"first bad: {culprit}\n")


def test_a_skip_a_collection_error_and_no_test_are_stepped_over(repository, shardcheck):
    test = "import pytest, lib\ndef test_other(): pass\ndef test_it(): assert lib.sound()\n"
    Path("test_it.py").write_text(test)
    commit("sound", "lib.py", new="def sound(): return True")
    commit("skips", "lib.py", "return True", "import pytest; pytest.skip('no')")
    commit("cannot be collected", "lib.py", "def", "fed")
    commit("mended", "lib.py", "fed", "def")
    commit("has no test", "test_it.py", "def test_it", "def it")
    commit("has it again", "test_it.py", "def it", "def test_it")
    commit("fails", "lib.py", "import pytest; pytest.skip('no')", "return False")
    status, output = shardcheck("bisect --repo . --good HEAD~6 --bad HEAD -- pytest test_it.py")
    assert status == 125
    assert "passes, but without test_it.py::test_it" in output
    assert "cannot be collected: cannot be judged" in output
    assert output.splitlines()[-1].count(",") == 5


def test_a_drift_is_followed_by_a_test_that_no_commit_has(repository, shardcheck):
    commit("whole", "lib.py", new="def total(x): return x.sum(0)")
    culprit = commit("in turn", "lib.py", "x.sum(0)", "sum(x)")
    commit("say more")
    Path("test_new.py").write_text(
        "import harness, lib, torch\n"
        "x = torch.randn(16, 512, generator=torch.Generator().manual_seed(0))\n"
        "def test_it(): harness.assert_agrees(lib.total(x.bfloat16()), lambda d: x.to(d).sum(0))\n"
    )
    line = "bisect --repo . --good HEAD~2 --bad HEAD --drift -- python -m pytest test_new.py"
    status, output = shardcheck(line)
    assert status == 0
    assert "with your checkout's test_new.py" in output
    assert output.endswith(f"first bad: {culprit}\n")


def test_over_releases(repository, shardcheck, tmp_path, monkeypatch, write_wheel):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    for version, sound in enumerate((True, False, False), 1):
        write_wheel(tmp_path / "index", "mine", str(version), {"mine/__init__.py": f"{sound=}"})
    Path("test_it.py").write_text("import mine\ndef test_it(): assert mine.sound")
    status, output = shardcheck("bisect --releases mine --good 1 --bad 3 -- pytest")
    assert status == 0
    assert output.endswith("first bad: 2\n")
