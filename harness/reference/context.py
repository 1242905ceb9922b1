"""What a check works with on one rank."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.case import Case
from harness.emulated import races
from harness.emulated.race import Race
from harness.engines.protocol import Engine
from harness.judge.trace import Moment, Trace
from harness.judge.verdict import Finding
from harness.ranks import DistEnv
from harness.workload.freeing import give_back_memory
from harness.workload.model import Model
from harness.workload.traits import ModelTraits


@dataclass(frozen=True)
class RankContext:
    case: Case
    env: DistEnv
    engine: type[Engine]
    model: Model
    traits: ModelTraits
    scratch: Path  # an empty folder that all ranks share
    trace: Trace
    reshards: bool = False  # the checkpoint in `scratch` is from another number of ranks
    evaluation_crash: str | None = None  # of an earlier attempt, so that this one does not evaluate
    sought: Finding | None = None  # of an earlier attempt, whose first wrong module this one finds
    loose_beside: bool = False  # for benchmarks: also hold it to a free-running DDP

    @contextlib.contextmanager
    def engine_at_work(self, moment: Moment) -> Iterator[None]:
        """Only in here are races looked for. All else on a rank is the check's own work."""
        found: list[Race] = []
        try:
            with races.collected() as found, races.watching(True):
                yield
        finally:
            self.trace.races += [(moment, race) for race in found]

    def tidy(self) -> None:
        """Between the phases of a step, so that what one has freed does not count in the next."""
        if self.traits.heavy:
            give_back_memory()


class NothingMoreToLearn(Exception):
    """Raised on all ranks at once when later steps cannot be compared. The trace says why."""
