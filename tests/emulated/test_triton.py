"""Runs triton_checks.py in a new Python, since torch looks for Triton only as it is imported."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TRITON = Path(sys.prefix, "triton")  # where `make venv` puts it


@pytest.mark.skipif(not TRITON.exists() and not find_spec("triton"), reason="it needs Triton")
def test_tritons_kernels_run():
    checks = Path(__file__).with_name("triton_checks.py")
    pytest_alone = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", checks]
    path = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, "-m", "harness.emulated", sys.executable, *pytest_alone],
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Triton's kernels, by its interpreter" in run.stderr
