import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from harness.scripts.api import run_comparison
from harness.scripts.comparison import Comparison

ROOT = Path(__file__).parents[2]
LOOP = f"{shlex.quote(sys.executable)} -m benchmarks.script_runs.loop"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    # A command's writes last in a library's bytecode cache, so there it can tell a test something.
    (tmp_path / "site-packages/__pycache__").mkdir(parents=True)
    (tmp_path / "cache").symlink_to("site-packages/__pycache__")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))


@pytest.fixture
def loop(warm_start):
    """Judges the hand-written loop, with one launch for each of `launches`."""

    def judge(*launches, both="--steps 3", baseline="", backend="gloo"):
        command = " && ".join(f"{LOOP} {both} --ranks 2 {flags}" for flags in launches)
        baseline = "none" if baseline is None else f"{LOOP} {both} {baseline}"
        return run_comparison(
            Comparison(command=command, baseline=baseline, backend=backend, timeout=600)
        )

    return judge


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def switches(tmp_path, warm_start):
    """Judges `train_with_switches.py`. The command has the baseline's flags, and then its own."""
    shutil.copy(Path(__file__).with_name("train_with_switches.py"), tmp_path / "train.py")

    def judge(both, *launches, baseline="", steps=4, **settings):
        command = " && ".join(f"python train.py {both} {flags}" for flags in launches or [""])
        baseline = "none" if baseline is None else f"python train.py {both} {baseline}"
        settings = {"backend": "gloo", "timeout": 600} | settings
        return run_comparison(
            Comparison(command=command, baseline=baseline, steps=steps, **settings)
        )

    return judge
