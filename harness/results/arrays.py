"""The cases that a run's tier held, which tell a case that the matrix dropped from a lost one."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.results.files import write_whole
from harness.results.record import Record
from harness.results.run import Arrays

FILE, FORMAT = "matrix.json", 1
# Where an earlier run names no tier, one that has shrunk by more is taken for another tier.
LEAST_SHARE = 0.8


def write_arrays(folder: Path, tier: str, ids: Iterable[str]) -> None:
    write_whole(folder / FILE, json.dumps({"format": FORMAT, "tier": tier, "ids": sorted(ids)}))


def read_arrays(folder: Path) -> Arrays | None:
    """Without them, every case that is gone counts as a regression."""
    try:
        stored = json.loads((folder / FILE).read_bytes())
        return Arrays(stored["tier"], frozenset(stored["ids"]))
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def dropped_ids(before: Sequence[Record], after: Sequence[Record]) -> set[str]:
    """Of one row: the cases that the same tier no longer holds, of models and engines that ran."""
    cases, now = (
        [r for r in side if r.case and r.ran and not r.left_over and not r.run.checked]
        for side in (before, after)
    )
    present = {record.run.arrays for record in now}
    arrays = present.pop() if len(present) == 1 else None
    if arrays is None:
        return set()
    models, engines = ({r.case.get(key) for r in now} for key in ("model", "engine"))
    is_as_large = len(arrays.ids) >= LEAST_SHARE * len({record.id for record in cases})

    def was_in_this_tier(record: Record) -> bool:
        if earlier := record.run.arrays:
            return earlier.tier == arrays.tier and record.id in earlier.ids
        return is_as_large

    return {
        record.id
        for record in cases
        if record.id not in arrays.ids
        and record.case.get("model") in models
        and record.case.get("engine") in engines
        and was_in_this_tier(record)
    }
