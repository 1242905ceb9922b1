"""Finds an engine: a built-in one, one of a `shardcheck.engines` entry point, or one in a file."""

import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.case import Case, UsageError, in_a_file, require_known, unknown
from harness.engines.declarations import Declarations
from harness.engines.trainers import TRAINERS
from harness.engines.versions import find_library, has_name, library_version, mentions

if TYPE_CHECKING:
    from harness.engines.protocol import Engine

ENTRY_POINT_GROUP = "shardcheck.engines"

# Each has a module of this name among its library's `declarations`, and one among its `drivers`.
BUILT_IN = {
    "ddp": "torch.{}.ddp:DDP",
    "zero-redundancy": "torch.{}.zero_redundancy:ZeroRedundancy",
    "fsdp": "torch.{}.fsdp:FSDP",
    "fsdp2": "torch.{}.fsdp2:FSDP2",
    "colossalai-ddp": "colossalai.{}.ddp:ColossalDDP",
    "colossalai-fsdp": "colossalai.{}.fsdp:ColossalFSDP",
    "colossalai-zero": "colossalai.{}.zero:ColossalZero",
    "colossalai-gemini": "colossalai.{}.gemini:ColossalGemini",
    "colossalai-legacy": "colossalai.{}.legacy:ColossalLegacy",
    "colossalai-hybrid": "colossalai.{}.hybrid:ColossalHybrid",
    "deepspeed": "deepspeed.{}.engine:DeepSpeed",
    "lightning": "lightning.{}.fabric:Lightning",
    "megatron": "megatron.{}.engine:Megatron",
}
_given: "dict[str, type[Engine]]" = {}


@functools.cache
def _locations(part: str = "drivers") -> dict[str, str]:
    added = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    built_in = {name: f"harness.engines.{at.format(part)}" for name, at in BUILT_IN.items()}
    return built_in | {entry.name: entry.value for entry in added}


def engine_names() -> list[str]:
    return list(_locations())


def engine_class(name: str) -> "type[Engine]":
    return _from_a_file(name) or _imported(name, "drivers")


def name_of(engine: "type[Engine]") -> str:
    """As `file.py:Class`, which from now on finds this very class."""
    _require_engine(engine, repr(engine))
    file = getattr(sys.modules.get(engine.__module__), "__file__", None)
    if file is None or "." in engine.__qualname__:
        raise UsageError(f"define {engine.__name__} at the top level of a file, for ranks to load")
    _given[name := f"{file}:{engine.__name__}"] = engine
    return name


def _from_a_file(name: str) -> "type[Engine] | None":
    if name in _given:
        return _given[name]
    if name.endswith(".py"):
        raise UsageError(f"name the engine's class, as in {name}:CLASS")
    if not (found := in_a_file(name)):
        return None
    file, class_name = found
    from harness.workload.user_files import load_user_file

    module = load_user_file(Path(file))
    if not isinstance(engine := getattr(module, class_name, None), type):
        own = [name for name, value in vars(module).items() if _is_class_of(module, value)]
        raise unknown(f"class of {Path(file).name}", class_name, own)
    _require_engine(engine, name)
    return getattr(module, class_name)


def _is_class_of(module: Any, value: object) -> bool:
    return inspect.isclass(value) and value.__module__ == module.__name__


def _require_engine(engine: object, name: str) -> None:
    if not (inspect.isclass(engine) and issubclass(engine, Declarations)):
        raise UsageError(
            f"{name} is no engine: adapt it in a subclass of harness.OptimizerEngine or "
            "harness.Engine, as docs/adding-an-engine.md shows"
        )
    if inspect.isabstract(engine):
        raise UsageError(
            f"{name} must define {', '.join(sorted(vars(engine)['__abstractmethods__']))}"
        )


def declarations_of(name: str) -> type[Declarations]:
    """For a built-in engine, this imports neither its driver nor torch."""
    return TRAINERS.get(name) or _from_a_file(name) or _imported(name, "declarations")


@functools.cache
def _imported(name: str, part: str) -> Any:
    require_known("engine", name, _locations())
    location = _locations(part)[name]
    try:
        return pkgutil.resolve_name(location)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise UsageError(
            f"the engine {name} cannot be imported from {location}: {problem}"
        ) from error


def matrix_engine(name: str) -> type[Declarations]:
    """Its declarations, unless its cases in the matrix would not be the ones that it declares."""
    engine, location = declarations_of(name), _locations()[name]
    # With a name that it inherited, its cases would run the other engine.
    if getattr(engine, "name", None) != name:
        raise UsageError(f"{location} is the engine {name}, so it must set name = {name!r}")
    if taken := sorted(engine.axes.keys() & {field.name for field in dataclasses.fields(Case)}):
        raise UsageError(
            f"{location} has options named as a case's own settings: {', '.join(taken)}"
        )
    return engine


def missing_library(engine: type[Declarations], case: Case | None = None) -> str | None:
    """The first, with what to install."""
    for library, owner in _libraries(engine, case):
        if find_library(library) is None:
            command = owner.install_command if owner else f"pip install {library}"
            return f"{library} is not installed: {command}"
    return None


def why_unavailable(engine: "type[Engine]", case: Case | None = None) -> str | None:
    """A missing library, or what the releases lack for the case."""
    if missing := missing_library(engine, case):
        return missing
    gap = _lacked_on_import(engine, case) or (None if case is None else engine.unsupported(case))
    return gap and f"not in these releases: {gap}"


def _libraries(
    engine: type[Declarations], case: Case | None
) -> Iterator[tuple[str, type[Declarations] | None]]:
    """Each with an engine that is of it."""
    for library in (engine.library,) if case is None else engine.libraries(case):
        engines = itertools.chain([engine], map(declarations_of, BUILT_IN))
        yield library, next((other for other in engines if other.library == library), None)


def _lacked_on_import(engine: type[Declarations], case: Case | None) -> str | None:
    for library, owner in _libraries(engine, case):
        for name, file in owner.used_on_import.items() if owner else ():
            if mentions(library, file, name) and not has_name(name):
                home = name.partition(".")[0]
                return (
                    f"{library} {library_version(library)} cannot be imported without {name}, "
                    f"which {home} {library_version(home)} has dropped"
                )
    return None
