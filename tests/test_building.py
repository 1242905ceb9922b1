"""Compiled code: built once, ahead of any case, or else a skip that says how to get it."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import building
from harness.building import BuildError, built
from harness.engines import colossalai_cuda_adam, cuda_toolkit

HANGS = """
import time
from harness.building import built

def make(output):
    (output.parent / "lock").touch()
    print("building", flush=True)
    time.sleep(60)

built("kernel", "a kernel", 1, make)
"""
needs_colossalai = pytest.mark.skipif(
    not importlib.util.find_spec("colossalai"), reason="needs colossalai"
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def shardcheck(*words):
    command = [sys.executable, "-m", "harness", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_many_ask_and_one_builds_for_each_release_of_torch(tmp_path, monkeypatch):
    builds = []

    def ask(_=None):
        return built("kernel", "a kernel", 1, lambda output: builds.append(output.touch()))

    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(ask, range(4)))
    assert len(builds) == 1
    (tmp_path / "version.py").write_text("another release")
    monkeypatch.setattr(building, "package_folder", lambda name: tmp_path)
    assert ask() != library


def test_a_killed_build_leaves_nothing_in_the_way():
    with subprocess.Popen([sys.executable, "-c", HANGS], stdout=subprocess.PIPE) as builder:
        assert builder.stdout.readline() == b"building\n"
        builder.kill()

    def make(output):
        assert not list(output.parent.iterdir())
        output.write_text("whole")

    library = built("kernel", "a kernel", 1, make)
    assert library.read_text() == "whole"
    assert not list(library.parent.glob("unfinished*"))


def test_a_failure_is_not_waited_for_twice():
    attempts = []

    def make(output):
        attempts.append(output)
        raise BuildError("no such header")

    for _ in range(2):
        with pytest.raises(BuildError, match="no such header"):
            built("kernel", "a kernel", 1, make)
    assert len(attempts) == 1


@pytest.mark.usefixtures("warm_start")
def test_without_a_compiler_emulated_gpus_say_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = shardcheck("check", "simple_net", "--engine", "ddp", "--backend", "emulated")
    assert done.returncode == 125
    assert "apt install g++" in done.stderr
    assert "Traceback" not in done.stderr


@needs_colossalai
@pytest.mark.usefixtures("warm_start")
def test_a_case_whose_kernel_cannot_be_built_is_a_skip(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = shardcheck("run", "--dist-backend=gloo", "-k", "colossalai-gemini and loose")
    assert "apt install g++" in done.stdout
    assert " skipped" in done.stdout.splitlines()[-1]
    assert "passed" not in done.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("release", "words", "is_usable"),
    [("12.4", "fits torch's 12.8", True), ("13.0", "install the CUDA toolkit 12.8", False)],
)
def test_a_toolkit_must_have_the_major_release_of_torchs(tmp_path, release, words, is_usable):
    assert (
        "missing: install the CUDA toolkit 12.8" in cuda_toolkit._nvcc(str(tmp_path), "12.8").state
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(
        f"#!/bin/sh\necho Cuda compilation tools, release {release},"
    )
    (tmp_path / "bin/nvcc").chmod(0o755)
    nvcc = cuda_toolkit._nvcc(str(tmp_path), "12.8")
    assert words in nvcc.state
    assert nvcc.is_usable is is_usable


@needs_colossalai
def test_the_cuda_kernel_names_the_tool_that_it_lacks(monkeypatch):
    monkeypatch.setattr(cuda_toolkit, "search_path", lambda: "/nowhere")
    with pytest.raises(BuildError, match="ninja is missing: pip install ninja"):
        colossalai_cuda_adam.build()
