"""Starts a command in a sandbox, ends it, and reads what it wrote."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from harness.sandbox import joining, tracer

_INSTALLATION = str(Path(__file__).parents[2])
_SECONDS_TO_END = 30
_POLL_SECONDS = 0.003
# Options whose value may happen to be the name of a program too.
_SRUN_TAKES_A_NAME = (
    "-J", "--job-name", "-p", "--partition", "-A", "--account", "-q", "--qos", "--comment",
    "-C", "--constraint", "-w", "--nodelist", "--prolog", "--epilog", "--task-prolog",
    "--task-epilog", "--reservation",
)  # fmt: skip
OUTSIDE = "_outside"  # in a folder of kept files, for those from outside the working directory


def python_calling(module: str, call: str) -> list[str]:
    """A Python that starts quickly, and takes nothing from the user's environment."""
    code = f"import sys; sys.path.append({_INSTALLATION!r}); import {module} as m; m.{call}"
    return [sys.executable, "-I", "-S", "-c", code]


class Sandbox:
    def __init__(
        self, line: str, folder: Path, shared: Path, variables: Mapping[str, str], output: IO[bytes]
    ) -> None:
        """`folder` is new, and lies in `shared`, which the command may really write to."""
        self.folder = folder = folder.resolve()
        for path in (folder, folder / "files", folder / joining.REQUESTS):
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

    def _told(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_text(errors="surrogateescape")
        return None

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

    @property
    def refusal(self) -> str | None:
        """Why it was stopped before a write."""
        return self._told("refusal")

    def take_in_this_thread(self) -> None:
        """For good: this process dies with the sandbox. Raises `OSError` if it cannot."""
        self._wait_for("tracer")
        joining.join(str(self.folder))

    def begin_dry_run(self) -> None:
        """From now on it opens no connection, and programs other than shells succeed unrun."""
        self.process.send_signal(tracer.BEGIN_DRY_RUN)
        self._wait_for("dry-run")

    @property
    def programs_not_run(self) -> list[list[str]]:
        """Of the dry run: each one's file, and then its `argv`."""
        return json.loads(self._told("dry-run") or "[]")

    def end(self) -> None:
        self.process.send_signal(tracer.STOP)
        try:
            self.process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self.process.kill()

    @property
    def written(self) -> dict[str, str]:
        """After its end: by the path that the command used, where each file lies."""
        return json.loads(self._told("written") or "{}")

    def keep(self, destination: Path) -> None:
        """Moves what the command wrote to a new folder on the sandbox's disk.

        Paths within the working directory stay relative.
        """
        destination.mkdir()
        for path, location in self.written.items():
            if Path(path).is_relative_to(Path.cwd()):
                target = destination / Path(path).relative_to(Path.cwd())
            else:
                target = destination / OUTSIDE / path.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            if Path(location).is_relative_to(self.folder):
                os.rename(location, target)
            else:  # a real file that was renamed, or one in shared memory
                shutil.copy2(location, target, follow_symlinks=False)


def run_srun() -> None:
    """Becomes the `srun` that the arguments name, with tasks that join the sandbox first."""
    srun, *words = sys.argv[1:]
    for index, word in enumerate(words):
        if shutil.which(word) and (index == 0 or words[index - 1] not in _SRUN_TAKES_A_NAME):
            words[index:index] = python_calling("harness.sandbox.joining", "run_joined()")
            break
    os.execv(srun, [srun, *words])


def discard(folder: Path) -> None:
    """What the command of the sandbox in this folder wrote."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(os.readlink(folder / "files" / "memory"), ignore_errors=True)
    shutil.rmtree(folder / "files", ignore_errors=True)
