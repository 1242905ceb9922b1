"""Starts a command in a sandbox, ends it, and reads what it wrote."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from harness.sandbox import joining, tracer

_SECONDS_TO_END = 30
_SECONDS_FOR_SRUN = 10
_POLL_SECONDS = 0.003
_SRUNS = "sruns"  # in a sandbox's folder, a file for each one that has started
# Options whose value may happen to be the name of a program too.
_SRUN_TAKES_A_NAME = (
    "-J", "--job-name", "-p", "--partition", "-A", "--account", "-q", "--qos", "--comment",
    "-C", "--constraint", "-w", "--nodelist", "--prolog", "--epilog", "--task-prolog",
    "--task-epilog", "--reservation",
)  # fmt: skip
OUTSIDE = "_outside"  # in a folder of kept files, for those from outside the working directory


def python_calling(module: str, call: str) -> list[str]:
    """A Python that starts quickly, and takes nothing from the user's environment."""
    code = f"import sys; sys.path.append({joining.INSTALLATION!r}); import {module} as m; m.{call}"
    return [sys.executable, "-I", "-S", "-c", code]


class SandboxFiles:
    """What a sandbox leaves in its folder. That may be read from another machine too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def _told(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_text(errors="surrogateescape")
        return None

    @property
    def refusal(self) -> str | None:
        """Why it was stopped before a write."""
        return self._told("refusal")

    @property
    def programs_not_run(self) -> list[list[str]]:
        """Of the dry run: each one's file, and then its `argv`."""
        return json.loads(self._told("dry-run") or "[]")

    @property
    def written(self) -> dict[str, str]:
        """After its end: by the path that the command used, where each file lies."""
        return json.loads(self._told("written") or "{}")

    def keep(self, destination: Path) -> None:
        """Moves what the command wrote to a folder on the sandbox's disk.

        Paths within the working directory stay relative.
        """
        destination.mkdir(exist_ok=True)
        for path, location in self.written.items():
            if Path(path).is_relative_to(Path.cwd()):
                target = destination / Path(path).relative_to(Path.cwd())
            else:
                target = destination / OUTSIDE / path.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            if Path(location).is_relative_to(self.folder):
                os.rename(location, target)
            elif os.path.lexists(location):  # a real file that was renamed, or one in memory
                shutil.copy2(location, target, follow_symlinks=False)


class Sandbox(SandboxFiles):
    def __init__(
        self, line: str, folder: Path, shared: Path, variables: Mapping[str, str], output: IO[bytes]
    ) -> None:
        """`folder` is new, and lies in `shared`, which the command may really write to."""
        super().__init__(folder)
        folder = self.folder
        for path in (folder, folder / "files", folder / joining.REQUESTS, folder / _SRUNS):
            path.mkdir(mode=0o700)
        words = [str(folder), str(shared.resolve()), line]
        # A changed folder lies on the scratch folder's disk, and git would stop its search there.
        added = {joining.SANDBOX: str(folder), "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
        self.process = subprocess.Popen(
            [*python_calling("harness.sandbox.tracer", "main()"), *words],
            env={**variables, **added},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._marked_processes: set[int] = set()

    def _wait_for(self, name: str) -> None:
        while self._told(name) is None and self.process.poll() is None:
            time.sleep(_POLL_SECONDS)

    def _ask(self, request: signal.Signals, answer: str) -> None:
        self.process.send_signal(request)
        self._wait_for(answer)
        (self.folder / answer).unlink(missing_ok=True)

    def holds(self, process: int) -> bool:
        """Whether the process with this id is in the sandbox. It is until it has wholly ended."""
        try:
            with open(f"/proc/{process}/status", "rb") as file:
                return b"TracerPid:\t%d\n" % self.process.pid in file.read()
        except OSError:
            return False

    def _processes(self) -> set[int]:
        ids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return set(filter(self.holds, ids))

    def mark(self) -> None:
        """Notes its processes and its files as they are now, for `rewind`."""
        self._marked_processes = self._processes()
        self._ask(tracer.MARK, answer="marked")

    def rewind(self) -> None:
        """Kills the processes that have started since `mark`, and undoes all writes since."""
        while self.process.poll() is None and (newer := self._processes() - self._marked_processes):
            for process in newer:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
        self._ask(tracer.REWIND, answer="rewound")

    def take_in_this_thread(self) -> None:
        """For good: this process dies with the sandbox. Raises `OSError` if it cannot."""
        self.wait_until_started()
        joining.join(str(self.folder))

    def wait_until_started(self) -> None:
        """Only then can a process join it."""
        self._wait_for("tracer")

    def begin_dry_run(self) -> None:
        """From now on it opens no connection, and programs other than shells succeed unrun."""
        self.process.send_signal(tracer.BEGIN_DRY_RUN)
        self._wait_for("dry-run")

    def _sruns(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return list(filter(self.holds, map(int, os.listdir(self.folder / _SRUNS))))
        return []

    def hold_what_follows_srun(self) -> None:
        """Stops the shell of each `srun`, which would otherwise go on once the tasks have ended."""
        for srun in self._sruns():
            with contextlib.suppress(OSError), open(f"/proc/{srun}/stat", "rb") as file:
                shell = int(file.read().rpartition(b")")[2].split()[1])
                if self.holds(shell):
                    os.kill(shell, signal.SIGSTOP)

    def _wait_until_ended(self, is_running: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while is_running() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def end_and_wait(self) -> None:
        """For a caller that does not adopt orphans. Killed processes free their GPUs slowly."""
        processes = self._processes()
        self.end()
        self._wait_until_ended(lambda: any(map(_is_running, processes)), _SECONDS_TO_END)

    def end(self) -> None:
        # An `srun` that is killed outright leaves its nodes allocated.
        self.hold_what_follows_srun()
        for srun in self._sruns():
            with contextlib.suppress(ProcessLookupError):
                os.kill(srun, signal.SIGTERM)
        self._wait_until_ended(self._sruns, _SECONDS_FOR_SRUN)
        self.process.send_signal(tracer.STOP)
        try:
            self.process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self.process.kill()


def _is_running(process: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] != b"Z"
    return False


def run_srun() -> None:
    """Becomes the `srun` that the arguments name, with tasks that join the sandbox first."""
    srun, *words = sys.argv[1:]
    if joining.is_traced():
        Path(os.environ[joining.SANDBOX], _SRUNS, str(os.getpid())).touch(mode=0o600)
    os.environ["SLURM_KILL_BAD_EXIT"] = "1"  # or the other tasks would wait for one that failed
    for index, word in enumerate(words):
        if shutil.which(word) and (index == 0 or words[index - 1] not in _SRUN_TAKES_A_NAME):
            joined = python_calling("harness.sandbox.joining", "run_joined()")
            words = [*_without_log_files(words[:index]), *joined, *words[index:]]
            break
    os.execv(srun, [srun, *words])


def _without_log_files(options: list[str]) -> list[str]:
    """Slurm's daemons would write them, from outside the sandbox."""
    kept: list[str] = []
    for before, word in zip(["", *options], options, strict=False):
        is_a_value = before in ("-o", "-e", "--output", "--error")
        if not (is_a_value or re.match(r"-[oe]|--(output|error)(=|$)", word)):
            kept.append(word)
    return kept


def discard(folder: Path) -> None:
    """What the command of the sandbox in this folder wrote."""
    discard_memory(folder)
    shutil.rmtree(folder / "files", ignore_errors=True)


def discard_memory(folder: Path) -> None:
    """Only the sandbox's own machine can."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(os.readlink(folder / "files" / "memory"), ignore_errors=True)
