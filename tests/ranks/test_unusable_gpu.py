"""A machine that has a GPU which torch cannot use. A script plays its nvidia-smi."""

import os
import subprocess
import sys

import pytest

from harness.ranks import gpus, run_on_ranks, settings

pytestmark = pytest.mark.skipif(bool(gpus.find_gpus().usable), reason="this GPU is usable")

TESTS = """
import pytest, harness

@pytest.mark.dist(world_size=1)
def test_marked(): pass

def nothing(rank, world_size, port): pass

def test_unmarked(): harness.spawn(nothing)

def test_plain(): pass
"""


@pytest.fixture
def python(tmp_path, warm_python):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "test_theirs.py").write_text(TESTS)
    variables = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    variables["PATH"] = f"{tmp_path}:{variables['PATH']}"
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)

    def run(*words):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [warm_python, "-m", *words]
        return subprocess.run(command, cwd=tmp_path, env=variables, timeout=600, **output)

    return run


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("pytest -p harness.plugin -m dist", 4),
        ("pytest -p harness.plugin --dist-results=results", 4),
        ("pytest -p harness.plugin -n 1", 4),
        ("pytest -p harness.plugin -k unmarked", 1),
        ("harness check simple_net --engine ddp", 125),
        ("harness doctor", 1),
    ],
)
def test_auto_stops_with_the_cause(python, words, status):
    done = python(*words.split())
    assert done.returncode == status, done.stdout
    assert "this machine has a GPU" in done.stdout
    assert "cannot use it" in done.stdout
    assert "--dist-backend=gloo runs on the CPU" in done.stdout
    assert "INTERNALERROR" not in done.stdout


@pytest.mark.parametrize("words", ["--dist-backend=gloo", "-k plain"])
def test_what_needs_no_gpu_still_runs(python, words):
    done = python("pytest", "-p", "harness.plugin", *words.split())
    assert done.returncode == 0, done.stdout


def test_a_card_without_a_driver_is_a_sign(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_DRIVER_FILES", ())
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", "")
    (card := tmp_path / "0000:17:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x040300\n")  # its sound chip
    assert gpus._sign_of_a_gpu() is None
    (card / "class").write_text("0x030200\n")
    assert gpus._sign_of_a_gpu() == "an NVIDIA card at 0000:17:00.0"


def visible_devices(env):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_ranks_on_gloo_see_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with settings.overridden(backend="gloo"):
        assert run_on_ranks(visible_devices, world_size=1) == [""]
