"""Builds one row's environment."""

import os
import shlex
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from harness.masking import masked
from harness.nightly.rows import Row

INSTALL_TIMEOUT = 3600
LINES_KEPT = 40
_PACKAGES = ("harness", "components_to_test", "suites", "pytest_shardcheck")
_HAS_US = "import importlib.util as u; print(bool(u.find_spec('pytest_shardcheck')))"


class BrokenRow(Exception):
    """It could not be installed, or pytest did not come to its end."""


class Environment(NamedTuple):
    python: str
    variables: dict[str, str]

    def call(self, *arguments: str) -> str:
        command = [self.python, *arguments]
        try:
            done = subprocess.run(
                command,
                env=self.variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=INSTALL_TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BrokenRow(f"{shlex.join(command)}: {error}") from None
        if done.returncode:
            last = done.stdout.strip().splitlines()[-LINES_KEPT:]
            raise BrokenRow("\n".join([f"{shlex.join(command)} failed:", *last]))
        return done.stdout

    def install(self, *arguments: str) -> None:
        self.call("-m", "pip", "install", "--quiet", "--no-input", *arguments)


def environment_of(row: Row, folder: Path) -> Environment:
    """pip runs every night, so that --upgrade finds new releases. A changed row starts afresh."""
    if row.install is None:
        return Environment(row.python, dict(os.environ))
    environment = Environment(str(folder / "bin" / "python"), _variables(folder))
    recipe, wanted = folder / "row.txt", masked(repr((row.python, row.install)))
    if not recipe.exists() or masked(recipe.read_text()) != wanted:
        environment._replace(python=row.python).call("-m", "venv", "--clear", str(folder))
    recipe.write_text(wanted)  # each night, as an earlier release left secrets in it
    for arguments in row.install:
        print(f"pip install {shlex.join(arguments)}", flush=True)
        environment.install(*arguments)
    if environment.call("-c", _HAS_US).split()[-1] == "False":
        _lend_shardcheck(environment, folder / "shardcheck")
    return environment


def _variables(folder: Path) -> dict[str, str]:
    """Nothing of the caller's Python reaches the row, nor the caller's pins."""
    own = ("PYTHONPATH", "PIP_CONSTRAINT")
    inherited = {name: value for name, value in os.environ.items() if name not in own}
    path = os.pathsep.join([str(folder / "bin"), os.environ.get("PATH", "")])
    return inherited | {"PATH": path, "DS_BUILD_OPS": "0"}


def _lend_shardcheck(environment: Environment, links: Path) -> None:
    """The one that is running, so that a row need not say where shardcheck comes from."""
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir()
    for package in _PACKAGES:
        (links / package).symlink_to(Path(__file__).resolve().parents[2] / package)
    environment.variables["PYTHONPATH"] = str(links)
    print("pip install what shardcheck needs", flush=True)
    environment.install(*(r for r in metadata.requires("shardcheck") or () if "extra ==" not in r))
