"""The warm stand-in for `python` does what the real one does."""

import os
import signal
import subprocess
import sys

import pytest

from harness.ranks.gpus import find_gpus

pytestmark = pytest.mark.skipif(bool(find_gpus().usable), reason="with GPUs, the real one is used")

DESCRIBES_ITSELF = """
import os, sys
print(__name__, sys.argv, sys.path, os.getcwd(), os.environ["GIVEN"], os.getppid(), input())
sys.exit(3)
"""


@pytest.mark.parametrize(
    "words", [["-c", DESCRIBES_ITSELF], ["-m", "script"], ["-mscript"], ["-u", "script.py"]]
)
def test_a_program_sees_the_same_start(warm_python, tmp_path, words):
    (tmp_path / "script.py").write_text(DESCRIBES_ITSELF)

    def run(python):
        done = subprocess.run(
            [python, *words, "an argument"],
            cwd=tmp_path,
            env=os.environ | {"GIVEN": "a value", "PYTHONPATH": "a folder"},
            input="a line\n",
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.returncode, done.stdout, done.stderr

    assert run(warm_python) == run(sys.executable)
    assert run(warm_python)[0] == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_fork(warm_python, number):
    code = "import time; print('up', flush=True); time.sleep(600)"
    with subprocess.Popen([warm_python, "-c", code], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(number)
        process.communicate(timeout=60)  # which ends once the fork has let go of the pipe
    assert process.returncode == -number


def test_torch_is_imported_ahead_unless_a_sitecustomize_must_run(warm_python, tmp_path):
    def has_torch():
        command = [warm_python, "-c", "import sys; print('torch' in sys.modules)"]
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output(command, env=variables, timeout=60) == b"True\n"

    assert has_torch()
    (tmp_path / "sitecustomize.py").touch()
    assert not has_torch()
