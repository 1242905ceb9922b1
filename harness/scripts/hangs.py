"""Notices that a run's ranks hang, and gets their stacks."""

import contextlib
import os
import time
from pathlib import Path

import psutil

import harness
from harness.sandbox.control import Sandbox
from harness.scripts.folder import STACK_SIGNAL, RunFolder

# A rank that waits for another uses no CPU under gloo. Under NCCL it spins, until --timeout.
IDLE_SHARE = 0.02
HANG_SECONDS = 60
HANG_SECONDS_AT_THE_START = 300  # a script may wait for a download, or for its data
# By then the stacks are taken, in case a timeout of the script's own ends the ranks first.
SECONDS_UNTIL_STACKS = 5
FRAMES_SHOWN = 8
_OUR_CODE = str(Path(harness.__file__).parent)


def hang_seconds(attempts: int) -> float:
    return HANG_SECONDS if attempts else HANG_SECONDS_AT_THE_START


class HangWatch:
    """Ranks hang if they take no step, and none of them uses the CPU or waits for a disk."""

    def __init__(self, folder: RunFolder, sandbox: Sandbox) -> None:
        self._folder = folder
        self._sandbox = sandbox
        self._attempts = 0
        self._cpu_seconds = 0.0
        self._checked_at = self._busy_at = self._stepped_at = time.monotonic()
        self.has_ranks = False  # on this machine
        self.stacks = ""  # if the ranks are idle

    @property
    def idle_seconds(self) -> float:
        return self._checked_at - self._busy_at

    @property
    def seconds_without_a_step(self) -> float:
        return time.monotonic() - self._stepped_at

    def hangs(self, attempts: int) -> bool:
        """To be called often, with the number of steps so far."""
        now = time.monotonic()
        if attempts != self._attempts:
            self._attempts = attempts
            self._busy_at = self._stepped_at = now
            self.stacks = ""
        if now >= self._checked_at + 1:
            self._check(now)
        return self.idle_seconds > hang_seconds(attempts)

    def _check(self, now: float) -> None:
        ranks = self._ranks()
        self.has_ranks = bool(ranks)
        cpu_seconds, waits_for_disk = _activity(list(ranks))
        share = abs(cpu_seconds - self._cpu_seconds) / (now - self._checked_at)
        self._cpu_seconds = cpu_seconds
        self._checked_at = now
        if not ranks or waits_for_disk or share > IDLE_SHARE * len(ranks):
            self._busy_at = now
        elif not self.stacks and self.idle_seconds > SECONDS_UNTIL_STACKS:
            self.take_stacks()

    def take_stacks(self) -> None:
        ranks = self._ranks()
        for process in ranks:
            with contextlib.suppress(psutil.Error, OSError):
                os.truncate(self._folder.stack_file(process.pid), 0)
                process.send_signal(STACK_SIGNAL)
        time.sleep(0.2)
        self.stacks = "".join(
            f"\nrank {rank} is at (most recent call first):{self._stack_of(process.pid)}"
            for process, rank in sorted(ranks.items(), key=lambda item: item[1])
        )

    def _stack_of(self, process: int) -> str:
        text = self._folder.stack_file(process).read_text(errors="replace")
        frames = [line for line in text.splitlines() if "File" in line and _OUR_CODE not in line]
        # The innermost frames say what it waits for, and the script's own say where.
        shown = frames[:3] + [frame for frame in frames[3:] if "-packages/" not in frame]
        if not shown:
            return "\n  (it does not answer)"
        return "".join(f"\n{frame}" for frame in shown[:FRAMES_SHOWN])

    def _ranks(self) -> dict[psutil.Process, int]:
        """Each live rank's process, with its number."""
        processes = []
        for pid in self._folder.processes():
            with contextlib.suppress(psutil.Error):
                if self._sandbox.holds(pid):  # or else the id may be a stranger's by now
                    processes.append(psutil.Process(pid))
        ranks = self._folder.ranks_by_process()
        stepping = {process: ranks[process.pid] for process in processes if process.pid in ranks}
        return stepping or _by_their_variables(processes)


def _by_their_variables(processes: list[psutil.Process]) -> dict[psutil.Process, int]:
    """Before the first step. Of a rank and its data loader's workers, the rank is the oldest."""
    oldest: dict[int, psutil.Process] = {}
    for process in sorted(processes, key=psutil.Process.create_time):
        with contextlib.suppress(psutil.Error, KeyError, ValueError):
            oldest.setdefault(int(process.environ()["RANK"]), process)
    return {process: rank for rank, process in oldest.items()}


def _activity(ranks: list[psutil.Process]) -> tuple[float, bool]:
    """The CPU seconds of the ranks and their children, and whether any waits for a disk."""
    seconds, waits_for_disk = 0.0, False
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            for process in (rank, *rank.children(recursive=True)):
                seconds += sum(process.cpu_times()[:4])
                waits_for_disk |= process.status() == psutil.STATUS_DISK_SLEEP
    return seconds, waits_for_disk
