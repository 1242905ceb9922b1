"""Numbers a process's steps, on from earlier launches', and stops it after the last."""

import contextlib
import os
import sys
from typing import Any

from harness.emulated import races
from harness.scripts.folder import (
    ANOTHER_LAUNCH,
    MOST_SKIPPED,
    Plan,
    RunFolder,
    StoppedLaunch,
)
from harness.scripts.records import Record
from harness.scripts.watching import environment
from harness.scripts.watching.refusing import DRY_RUN, wait_for_the_end


class StepCount:
    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self.step = self._taken = self.records = 0
        self._optimizers: list[Any] = []  # that have had their turn in the latest step
        self._usual_turns, self._is_taken = 0, False
        self._begin_launch()
        os.register_at_fork(after_in_child=self._begin_launch)

    def _begin_launch(self) -> None:
        with contextlib.suppress(OSError):
            self.step, self._taken = self._folder.progress()
        self.first_step, self.is_new_launch = self.step + 1, True
        self._launch_step = self.first_step  # which a resume within the process leaves as it is
        steps = self._plan.longer_launches.get(self.first_step, self._plan.steps)
        self._most_taken = self._taken + steps
        self._last_step = min(self.step + steps + MOST_SKIPPED, self._plan.most_attempts)
        races.log_to(self._folder.race_log(self.step + 1))

    def resume_in_process(self) -> None:
        self.first_step, self.is_new_launch, self._optimizers = self.step + 1, False, []

    def awaits(self, optimizer: Any) -> bool:
        """Whether the latest step could still take in this optimizer's turn."""
        return bool(self._optimizers) and all(optimizer is not o for o in self._optimizers)

    def begin_step(self) -> None:
        if not self.records and self._folder.told(DRY_RUN):
            self._folder.tell(ANOTHER_LAUNCH, _script())
            wait_for_the_end()
        self.stop_if_done()
        self._usual_turns, self._optimizers = len(self._optimizers), []
        self.step, self._is_taken = self.step + 1, False

    def begin_turn(self, optimizer: Any) -> None:
        self._optimizers.append(optimizer)

    def end_turn(self, record: Record) -> None:
        self._folder.add(record, self.records)
        self.records += 1
        races.log_to(self._folder.race_log(self.step + 1))
        if not record.is_skipped and not self._is_taken:
            self._taken, self._is_taken = self._taken + 1, True
        if len(self._optimizers) == self._usual_turns:
            self.stop_if_done()

    def stop_if_done(self) -> None:
        if self._taken >= self._most_taken or self.step >= self._last_step:
            self._folder.finish(*environment.place(), StoppedLaunch(self._launch_step, _script()))
            wait_for_the_end()


def _script() -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec.name.removesuffix(".__main__") if spec else os.path.basename(sys.argv[0])
