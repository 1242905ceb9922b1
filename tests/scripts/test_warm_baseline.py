"""A fork of a paused baseline does what a real start does, or else there is a real start."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import harness
from harness import startup
from harness.judge.verdict import CannotJudge
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.launching import Launcher
from harness.scripts.paused import SPOILED
from harness.scripts.warm import WarmBaseline, can_pause

PLAN = Plan(steps=2, most_attempts=2, is_baseline=True)
TRAINING = """
model = torch.nn.Linear(3, 2)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.full((1, 3), random.random())).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def library(script, monkeypatch):
    """Installs a module that adds its name to cache/imports whenever it is imported."""
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site-packages"), prepend=":")

    def install(name, code=""):
        log = os.path.abspath("cache/imports")
        note = f"with open({log!r}, 'a') as log: print(__name__, file=log)\n"
        script(note + code, f"site-packages/{name}.py")

    return install


def imports():
    return Path("cache/imports").read_text().split()


@pytest.fixture
def forks(tmp_path):
    """The exit status and the output of each of two runs, or else why there was no fork."""

    def run(line):
        folder = RunFolder(tmp_path / "scratch" / "warm")
        folder.create(PLAN)
        variables = os.environ | {"PYTHONPATH": startup.python_path(), "PYTHONUNBUFFERED": "1"}
        warm, results = WarmBaseline(line, folder, variables), []
        try:
            for _ in range(2):
                warm.begin_run(variables)
                wait_until(lambda: warm.poll() is not None)
                if warm.has_failed:
                    wait_until((folder.path / SPOILED).read_text)  # it exists before it is written
                    return (folder.path / SPOILED).read_text()
                results.append((warm.poll(), warm.output.read_text()))
                warm.end_run()
        finally:
            warm.close()
        return results

    return run


@pytest.fixture
def launcher(tmp_path, library, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    # It would end the other children of this process too.
    monkeypatch.setattr("harness.scripts.launching.kill_descendants", lambda spared=None: None)
    (home := tmp_path / "scratch" / "home").mkdir()
    launcher = Launcher(home, os.environ, timeout=300)
    yield launcher
    launcher.close()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def really(line):
    done = subprocess.run(
        line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120
    )
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("line", "pauses"),
    [
        ("python train.py --name 'a; b' --out=\"$HOME/x\"", True),
        ("export CUDA_VISIBLE_DEVICES=0\nA=1 B= /opt/bin/python3.11 -u -m train", True),
        ("torchrun --nproc-per-node 2 train.py", True),
        ("PYTHONPATH=src python train.py", True),
        ("PYTHONPATH=src .venv/bin/python train.py", False),
        ("torchrun --no-python sh run.sh", False),
        ("python train.py && python train.py --resume", False),
        ("python train.py > log", False),
        ('python train.py --out "$(mktemp -d)"', False),
        ("python -I train.py", False),
        ("python -c 'import train'", False),
        ("sh run.sh", False),
    ],
)
def test_only_a_line_that_starts_one_python_pauses(line, pauses):
    assert can_pause(line) == pauses


@pytest.mark.parametrize("program", ["job/train.py", "-m job.train", "-m job"])
def test_a_fork_runs_the_script_as_python_does(forks, library, script, program):
    library("big")
    Path("job").mkdir()
    code = """
        import atexit, multiprocessing, os, sys
        import big
        if __name__ == "__main__":
            atexit.register(print, "at exit")
            print(__file__, __spec__ and __spec__.name, sys.argv, sys.path[0], sorted(globals()))
            print([name for name in os.environ if "WARM" in name or "NVML" in name])
            child = multiprocessing.get_context("spawn").Process(target=print, args=["spawned"])
            child.start()
            child.join()
            raise SystemExit(3)
    """
    script(code, "job/train.py")
    script(code, "job/__main__.py")
    line = f"python -u {program} --flag 'two words'"
    expected = really(line)
    assert expected[0] == 3
    assert forks(line) == [expected, expected]


def test_libraries_are_imported_once_and_the_users_modules_in_each_run(forks, library, script):
    library("first")
    library("second")
    library("third")
    library("lazy", "def __getattr__(name):\n    if name == 'Trainer': import third")
    library("unused")
    script("print('mine'); import second", "mine.py")
    script("""
        try:
            import missing
        except ImportError:
            missing = None
        import first, lazy, mine
        if missing:
            import unused
        lazy.Trainer
    """)
    assert forks("python train.py") == [(0, "mine\n")] * 2
    assert imports() == ["first", "lazy", "second", "third"]


def test_a_library_sees_the_variables_and_the_path_that_the_script_sets(forks, library, script):
    library("big", "mode = 'the installed one'")
    Path("site-packages/patched").mkdir()
    library("patched/big", "import os; mode = os.environ['MODE']")
    script("""
        import os, sys
        print(os.environ.get("MODE"), any("patched" in entry for entry in sys.path))
        os.environ["MODE"] = "fast"
        HERE = os.path.dirname(os.path.abspath(__file__))
        sys.path.insert(0, os.path.join(HERE, "site-packages", "patched"))
        import big
        print(big.mode)
    """)
    assert forks("python train.py") == [(0, "None False\nfast\n")] * 2
    assert imports() == ["big"]


def test_nothing_is_imported_ahead_of_a_patch(forks, library, script):
    library("base", "value = 1")
    library("user", "from base import value")
    script("import base\nbase.value = 2\nimport user\nprint(user.value)")
    assert forks("python train.py") == [(0, "2\n")] * 2
    assert imports() == ["base", "user", "user"]


def test_each_run_sees_the_files_as_the_imports_left_them(forks, library, script):
    library("big", "with open('settings', 'w') as file: file.write('imported')")
    Path("data").write_text("real")
    script("""
        import os, big
        print(open("settings").read(), open("data").read(), os.path.exists("checkpoint"))
        os.rename("data", "checkpoint")
        open("settings", "a").write(" and run")
    """)
    assert forks("python train.py") == [(0, "imported real False\n")] * 2
    assert not Path("settings").exists()


def test_no_process_outlives_its_run(forks, script):
    script("""
        import os, subprocess
        if os.path.exists("cache/id"):
            status = f"/proc/{open('cache/id').read()}/status"
            print(os.path.exists(status) and "zombie" not in open(status).read())
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("cache/id", "w").write(str(daemon.pid))
    """)
    assert forks("python train.py") == [(0, ""), (0, "False\n")]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import threading, time; threading.Timer(600, print).start()", "started a thread"),
        ("log = open('log', 'w')", "/log open"),
        ("import multiprocessing; lock = multiprocessing.Lock()", "shared memory"),
        ("import mine", "a library imports"),
        ("raise SystemExit(2)", "raised SystemExit(2)"),
        ("import os; os.environ.get('MODE')", "it sets MODE"),
        ("import random; random.random()", "used a random generator"),
    ],
)
def test_it_gives_up_where_a_fork_could_differ(forks, library, script, code, reason):
    library("big", code)
    script("", "mine.py")
    script("""
        import os, random, sys
        os.environ["MODE"] = sys.argv[1]
        random.seed(0)
        import big
    """)
    assert reason in forks("python train.py fast")


def test_a_script_without_a_seed_agrees_with_its_forked_baseline(library, script):
    library("drawing", "import random; random.getrandbits(24)")
    script("import os, random, torch, drawing" + TRAINING)
    result = harness.compare("python train.py", "python train.py", steps=2)
    assert "its baseline" in result.headline
    assert imports() == ["drawing", "drawing"]  # by the command, and once for all the baseline's
    assert not any(Path("scratch").iterdir())
    assert not [child for child in psutil.Process().children() if "train.py" in child.cmdline()]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_ends_the_paused_baseline(script, ending):
    script("import json")
    scratch = Path("scratch").absolute()
    flags = ["--baseline", "python train.py", "--", "sleep 600"]
    with subprocess.Popen(
        [sys.executable, "-m", "harness", "compare", *flags],
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            wait_until(lambda: any(scratch.glob("*/warm-1/paused-*")))
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(ending)
    wait_until(lambda: not any(scratch.iterdir()))
    wait_until(lambda: not any(map(is_running, descendants)))


def test_a_baseline_that_needs_the_hub_is_forked_anew_with_downloads(launcher, library, script):
    library("hub", "import os; is_offline = os.environ.get('HF_HUB_OFFLINE') == '1'")
    script(
        "import os, random, torch, hub\n"
        "if hub.is_offline: raise OSError('Offline mode is enabled')" + TRAINING
    )
    assert launcher.run("python train.py", PLAN, "the baseline").progress().steps == 2
    assert launcher.has_forked
    assert launcher.notes == ["the baseline failed with the hub offline, so it could download"]


def test_a_baseline_that_fails_as_a_fork_is_started_afresh(launcher, library, script):
    library("big", "import os; process = os.getpid()")
    script("import os, random, torch, big\nassert big.process == os.getpid()" + TRAINING)
    assert launcher.run("python train.py", PLAN, "the baseline").progress().steps == 2
    assert not launcher.has_forked
    script("raise ValueError('its own fault')", "broken.py")
    with pytest.raises(CannotJudge, match=r"(?s)the baseline failed .* its own fault"):
        launcher.run("python broken.py", PLAN, "the baseline")


def test_the_ranks_of_torchrun_are_forked(launcher, library, script):
    library("big")
    script("import os, random, torch, big" + TRAINING)
    script(
        """
        from torch.distributed.run import main
        from harness.ranks.loopback import stores_on_loopback
        with stores_on_loopback():  # torch's own would listen on every interface
            main()
        """,
        "torchrun",
    )
    flags = "--standalone --local-addr=127.0.0.1 --nproc-per-node 2"
    line = f"{shlex.quote(sys.executable)} torchrun {flags} train.py"
    for _ in range(2):
        folder = launcher.run(line, PLAN, "the baseline")
        assert sorted(folder.ranks_by_process().values()) == [0, 1]
    assert launcher.has_forked
    assert imports() == ["big", "big"]
