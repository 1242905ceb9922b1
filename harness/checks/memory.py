"""Refuses a case that would not fit the machine's memory, before any rank starts."""

import functools
import re
from pathlib import Path

from harness.case import Case
from harness.judge.verdict import CannotJudge
from harness.ranks.nodes import nodes
from harness.workload.model import Model
from harness.workload.size import count_elements

GIB = 2**30
# docs/figures.md has the runs behind these.
BYTES_AN_ELEMENT_A_RANK = {"numerics": 64, "overflow": 80, "checkpoint": 112}
BYTES_A_RANK = GIB // 2
# (limit, use, where its reclaimable cache is counted) under cgroup v2 and v1.
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def require_room(case: Case, model: Model) -> int | None:
    """Returns the model's size, unless it is one of the registry's tiny ones."""
    if model.is_built_in:
        return None
    free, ranks = available_bytes(), -(-case.most_ranks // nodes.count)
    check = "checkpoint" if case.judge == "loose" else case.check  # it keeps a second optimizer
    an_element = BYTES_AN_ELEMENT_A_RANK[check]
    elements = _counted(model)
    needed = ranks * (BYTES_A_RANK + an_element * elements)
    if needed > free:
        shrink = "leave out --full-size" if case.full_size else "build it smaller"
        raise CannotJudge(
            f"{case.model} is too large for this machine: with its {elements:,} parameters, the "
            f"{case.check} check on {ranks} rank{'s' * (ranks > 1)} needs about "
            f"{needed / GIB:,.1f} GiB of memory, and {free / GIB:,.1f} GiB are available. "
            f"Use fewer ranks, or {shrink}."
        )
    return elements


@functools.cache
def _counted(model: Model) -> int:
    return count_elements(model, available_bytes() // min(BYTES_AN_ELEMENT_A_RANK.values()))


def available_bytes() -> int:
    """Of the machine, or of the container if that has less."""
    free = [1024 * _field(Path("/proc/meminfo"), "MemAvailable:")]
    for names in _CGROUPS:
        limit, use, statistics = (Path("/sys/fs/cgroup", name) for name in names)
        if limit.exists() and limit.read_text().strip().isdecimal():
            cache = _field(statistics, "inactive_file") + _field(statistics, "active_file")
            free.append(int(limit.read_text()) - int(use.read_text()) + cache)
    return min(free)


def _field(file: Path, name: str) -> int:
    found = file.exists() and re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
