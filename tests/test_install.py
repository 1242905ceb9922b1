"""The installed product, in a new environment and another folder. It runs the examples too."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("harness", "components_to_test", "suites", "pytest_shardcheck")
SOURCES = (*PACKAGES, "pyproject.toml", "README.md")
PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
# Python compiles the few modules that a test imports, where pip would compile them all.
INSTALL = [*PIP, "install", *OFFLINE, "--no-compile", "--ignore-installed"]


def run(*words, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        words, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    copy.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    return copy


@pytest.fixture
def environment(tmp_path):
    """The programs of a new environment, which borrows pip, setuptools and torch from this one."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (libraries,) = folder.glob("lib/python*/site-packages")
    (libraries / "borrowed.pth").write_text(site.getsitepackages()[0])
    return folder / "bin"


def test_from_a_wheel(tmp_path, source, environment):
    run(sys.executable, *PIP, "wheel", *OFFLINE, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("shardcheck-*.whl")
    run(environment / "python", *INSTALL, wheel, cwd=tmp_path)
    shutil.rmtree(source)
    home = shutil.copytree(ROOT / "examples", tmp_path / "home" / "examples").parent
    (home / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    where = run(environment / "python", "-c", "import harness; print(harness.__file__)", cwd=home)
    assert Path(where.strip()).is_relative_to(environment.parent)

    shardcheck = environment / "shardcheck"
    flags = ["--dist-results=r", "-W", "error::pytest.PytestAssertRewriteWarning"]
    output = run(shardcheck, "run", "-k", "zero-redundancy and numerics", *flags, cwd=home)
    assert re.search(r"cases: \d+ agree with DDP", output)
    assert (home / run(shardcheck, "report", "r", cwd=home).strip()).is_file()
    (home / "pytest.ini").unlink()
    assert "dist tests: 3 passed" in run(
        environment / "python", "-m", "pytest", "examples/test_my_training.py", cwd=home
    )

    on_emulated_gpus = ["check", "simple_net", "--engine", "ddp", "--backend", "emulated"]
    assert "ran with: emulated GPUs" in run(shardcheck, *on_emulated_gpus, cwd=home)

    files = ["my_model.py", *["ds_config.json"] * bool(importlib.util.find_spec("deepspeed"))]
    for file in files:
        command = re.search("shardcheck (check .*)", (home / "examples" / file).read_text())[1]
        assert "agrees with DDP" in run(shardcheck, *command.split(), cwd=home)


def test_an_editable_install_raises_no_warning_in_another_project(tmp_path, source, environment):
    run(environment / "python", *INSTALL, "-e", source, cwd=tmp_path)
    (project := tmp_path / "project").mkdir()
    (project / "tests").mkdir()
    (project / "tests" / "harness.py").write_text("own = True")
    (project / "tests" / "test_plain.py").write_text("from harness import own\ndef test_it(): pass")
    output = run(environment / "python", "-m", "pytest", "-W", "error", cwd=project)
    assert "shardcheck-" in output
    assert "1 passed" in output


def test_from_a_git_url(tmp_path, source, environment):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *words, cwd=source)
    url = f"git+{source.as_uri()}"
    run(environment / "python", *INSTALL, url, cwd=tmp_path)
    shutil.rmtree(source)
    check = ["check", "simple_net", "--engine", "fsdp2"]
    assert "agrees with DDP" in run(environment / "shardcheck", *check, cwd=tmp_path)
