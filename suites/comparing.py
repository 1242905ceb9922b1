"""Runs `shardcheck compare` as a user would, on a fresh copy of a folder of scripts."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from harness.results.record import Record
from harness.results.store import read_results

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Answer(NamedTuple):
    status: int
    output: str
    records: list[Record]  # that it stored


def cases_in(file: Path) -> list[dict[str, Any]]:
    return tomllib.loads(file.read_text(encoding="utf-8"))["case"]


def why_unavailable(needs: Sequence[str]) -> str | None:
    """Says which of these requirements this environment lacks."""
    for requirement in map(Requirement, needs):
        try:
            release = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            return f"{requirement.name} is not installed"
        if not requirement.specifier.contains(release, prereleases=True):
            return f"not in these releases: the script needs {requirement}"
    return None


def compare(
    scripts: Path, flags: Sequence[str], command: str, packages: Sequence[Path] = ()
) -> Answer:
    """`packages` are folders that are laid over the installed releases."""
    path = list(map(str, packages))
    if inherited := os.environ.get("PYTHONPATH"):
        path.append(inherited)
    # The commands run in another folder, from which a plain checkout would not be found.
    path.append(str(Path(__file__).parents[1]))
    variables = {
        "PYTHONPATH": os.pathsep.join(path),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results")
        words = ["compare", *flags, "--results", str(results), "--", command]
        done = subprocess.run(
            [sys.executable, "-m", "harness", *words],
            cwd=shutil.copytree(scripts, Path(scratch, "scripts")),
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        records = read_results(results) if results.exists() else []
        return Answer(done.returncode, done.stdout + done.stderr, records)
