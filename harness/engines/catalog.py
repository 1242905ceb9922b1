"""Finds an adapter by name: the built-in ones, and those of `shardcheck.engines` entry points."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import itertools
import pkgutil

from harness.case import Case, UsageError, require_known
from harness.engines.protocol import Engine

ENTRY_POINT_GROUP = "shardcheck.engines"

BUILT_IN = {
    "ddp": "harness.engines.ddp:DDP",
    "zero-redundancy": "harness.engines.zero_redundancy:ZeroRedundancy",
    "fsdp": "harness.engines.fsdp:FSDP",
    "fsdp2": "harness.engines.fsdp2:FSDP2",
    "colossalai-ddp": "harness.engines.colossalai_ddp:ColossalDDP",
    "colossalai-fsdp": "harness.engines.colossalai_fsdp:ColossalFSDP",
    "colossalai-zero": "harness.engines.colossalai_zero:ColossalZero",
    "colossalai-gemini": "harness.engines.colossalai_gemini:ColossalGemini",
    "colossalai-legacy": "harness.engines.colossalai_legacy:ColossalLegacy",
    "colossalai-hybrid": "harness.engines.colossalai_hybrid:ColossalHybrid",
    "deepspeed": "harness.engines.deepspeed:DeepSpeed",
    "lightning": "harness.engines.lightning:Lightning",
}


@functools.cache
def _locations() -> dict[str, str]:
    added = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return BUILT_IN | {entry.name: entry.value for entry in added}


def engine_names() -> list[str]:
    return list(_locations())


@functools.cache
def engine_class(name: str) -> type[Engine]:
    require_known("engine", name, _locations())
    location = _locations()[name]
    try:
        return pkgutil.resolve_name(location)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise UsageError(
            f"the engine {name} cannot be imported from {location}: {problem}"
        ) from error


def matrix_engine(name: str) -> type[Engine]:
    """The adapter, unless its cases in the matrix would not be the ones that it declares."""
    engine, location = engine_class(name), _locations()[name]
    # With a name that it inherited, its cases would run the other engine.
    if getattr(engine, "name", None) != name:
        raise UsageError(f"{location} is the engine {name}, so it must set name = {name!r}")
    if taken := sorted(engine.axes.keys() & {field.name for field in dataclasses.fields(Case)}):
        raise UsageError(
            f"{location} has options named as a case's own settings: {', '.join(taken)}"
        )
    return engine


def why_unavailable(engine: type[Engine], case: Case | None = None) -> str | None:
    """The first missing library, or what the releases lack for the case, and what to install."""
    for library in (engine.library,) if case is None else engine.libraries(case):
        if importlib.util.find_spec(library) is None:
            engines = itertools.chain([engine], map(engine_class, BUILT_IN))
            commands = (other.install_command for other in engines if other.library == library)
            return f"{library} is not installed: {next(commands, f'pip install {library}')}"
    gap = None if case is None else engine.unsupported(case)
    return gap and f"not in these releases: {gap}"
