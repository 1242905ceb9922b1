"""What it takes to repeat one test: its command, and the releases that it imports."""

import argparse
import functools
import shlex
import site
import sys
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType

import pytest

from harness.engines.versions import library_version

# What chooses tests, spreads them out or reports on them. Any other flag may decide the outcome.
_DROPPED = (
    *("-k", "-m", "-n", "--numprocesses", "--dist", "--maxfail", "--deselect", "--ignore"),
    *("--junitxml", "--junit-xml", "--dist-results", "--dist-row", "--dist-shard"),
)
_DROPPED_SWITCHES = ("--dist-store-all", "--dist-models-only", "--lf", "--last-failed", "--pyargs")
_NO_SUSPECTS = ("pytest", "_pytest", "harness", "pytest_shardcheck", "components_to_test", "suites")
_SUITES = Path(__file__).resolve().parents[2] / "suites"


def command_of(item: pytest.Item, repository: Path | None) -> str:
    """For the top of the repository, or without one for the folder that pytest ran in."""
    config, file = item.config, item.path.resolve()
    start = repository or config.invocation_params.dir.resolve()
    _, colons, name = item.nodeid.partition("::")
    if file.is_relative_to(_SUITES) and not _SUITES.parent.samefile(start):
        test = ["--pyargs", f"suites.{file.stem}{colons}{name}"]
    else:
        test = [f"{file.relative_to(start) if file.is_relative_to(start) else file}{colons}{name}"]
    return shlex.join(["pytest", *test, *_flags(config)])


@functools.cache
def _flags(config: pytest.Config) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in _DROPPED:
        parser.add_argument(flag)
    for flag in _DROPPED_SWITCHES:
        parser.add_argument(flag, action="store_true")
    if config.inipath and config.inipath.is_char_device():  # as `shardcheck run` sets them
        for flag in ("-c", "-o", "-p", "--rootdir", "--confcutdir"):
            parser.add_argument(flag)
    _, words = parser.parse_known_args(list(map(str, config.invocation_params.args)))
    return [word for word in words if word not in (config.getoption("file_or_dir") or ())]


def releases_imported_by(item: pytest.Item) -> dict[str, str]:
    """torch's, and those of the libraries that the test's file, or the code that it tests, uses."""
    return dict(_releases(getattr(item, "module", None)))


@functools.cache
def _releases(test: ModuleType | None) -> dict[str, str]:
    releases = {"torch": metadata.version("torch")}
    seen, modules = {"", *_NO_SUSPECTS, *sys.stdlib_module_names}, [test] if test else []
    while modules:
        for package in sorted(_packages_used_by(modules.pop()) - seen):
            seen.add(package)
            if not (file := getattr(sys.modules.get(package), "__file__", None)):
                continue
            if (version := library_version(package))[0].isdigit():
                releases[package] = version
            if not file.startswith((*site.getsitepackages(), site.getusersitepackages())):
                loaded = list(sys.modules.items())
                modules += [own for name, own in loaded if name.partition(".")[0] == package]
    return releases


def _packages_used_by(module: ModuleType) -> set[str]:
    values = list(getattr(module, "__dict__", {}).values())
    origins = [value.__name__ for value in values if issubclass(type(value), ModuleType)]
    origins += [
        value.__module__ for value in values if issubclass(type(value), type | FunctionType)
    ]
    return {str(origin or "").partition(".")[0] for origin in origins}
