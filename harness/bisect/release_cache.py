"""Lists a package's releases, and installs them beside the user's environment, never into it."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.cache import cache_folder
from harness.case import UsageError

PIP_TIMEOUT = 1800


class NotInstalled(Exception):
    """pip could not install the release."""


def releases_of(package: str, prereleases: bool = False) -> list[Version]:
    """Oldest first, from whichever index pip is set up to use. Yanked ones are left out."""
    flags = ["--pre"] if prereleases else []
    done = _pip("index", "versions", *flags, package)
    listed = re.search("^Available versions: (.*)", done.stdout, re.MULTILINE)
    if not listed:
        raise UsageError(f"pip finds no releases of {package}: {_last_line(done)}")
    return sorted({Version(Version(text).public) for text in listed[1].split(",")})


def installed(package: str, release: str) -> Path:
    """The folder for PYTHONPATH. The package's own requirements come from the environment.

    Except torch's: a build of it loads only the CUDA libraries that it was made with.
    """
    cache = cache_folder() / "releases" / sysconfig.get_config_var("SOABI")
    folder = cache / f"{canonicalize_name(package)}-{release}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
        if not folder.exists():
            target = Path(scratch, "whole")  # so that a cut install is never taken for one
            flags = ["--no-compile", "--no-user", "--target", str(target)]
            if canonicalize_name(package) != "torch":
                flags.append("--no-deps")
            done = _pip("install", *flags, f"{package}=={release}")
            if done.returncode:
                raise NotInstalled(_last_line(done))
            target.rename(folder)
    return folder


def with_requirements(package: str, release: str) -> list[Path]:
    """Its folder, and one for each library whose release in the environment it rules out."""
    folders = [installed(package, release)]
    if canonicalize_name(package) == "torch":  # which brings its own
        return folders
    for own in metadata.distributions(path=[str(folders[0])]):
        for wanted in filter(_is_ruled_out, map(Requirement, own.requires or ())):
            if newest := max(wanted.specifier.filter(releases_of(wanted.name)), default=None):
                folders += with_requirements(wanted.name, str(newest))
    return folders


def _is_ruled_out(wanted: Requirement) -> bool:
    # Another torch takes gigabytes, and engines run well past the one that they name.
    if wanted.name == "torch" or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
        return False
    present = (found.version for found in metadata.distributions(name=wanted.name))
    return any(not wanted.specifier.contains(version, prereleases=True) for version in present)


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    # The user's constraints are for the environment, and would pin the very release at issue.
    environment = os.environ | {"DS_BUILD_OPS": "0", "PIP_CONSTRAINT": os.devnull}
    command = [sys.executable, "-m", "pip", "--no-input", "--disable-pip-version-check", *arguments]
    try:
        return subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PIP_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"it took over {PIP_TIMEOUT} s")


def _last_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines()
    errors = [line for line in lines if line.lower().startswith("error")]
    return (errors or lines or ["it gave no reason"])[-1]
