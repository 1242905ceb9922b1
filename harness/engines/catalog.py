"""Finds an adapter by name: the built-in ones, and those of `shardcheck.engines` entry points."""

import functools
import importlib.metadata
import importlib.util
import pkgutil

from harness.case import require_known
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
    return pkgutil.resolve_name(_locations()[name])


def why_unavailable(engine: type[Engine]) -> str | None:
    if importlib.util.find_spec(engine.library) is None:
        return f"{engine.library} is not installed: {engine.install_command}"
    return None
