"""Runs one command in a sandbox and under watch, and ends it once it has taken its steps."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from harness import startup
from harness.emulated import races
from harness.judge.verdict import CannotJudge
from harness.ranks.descendants import kill_descendants
from harness.sandbox.control import Sandbox, discard, python_calling
from harness.scripts import failures, uploads
from harness.scripts.folder import Plan, RunFolder, for_the_owner
from harness.scripts.hangs import SECONDS_UNTIL_STACKS, HangWatch
from harness.scripts.progress import Progress
from harness.startup.imports import EMULATED, WATCHED

POLL_SECONDS = 0.02
_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "colossalai")
_SHIM = """#!/bin/sh
case "$PYTHONPATH:" in
{startup}:*) ;;
*) export PYTHONPATH={startup}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {program} "$@"
"""

Callback = Callable[[RunFolder, Sandbox], None]


class Launcher:
    def __init__(self, home: Path, variables: Mapping[str, str], timeout: float) -> None:
        self._home, self._timeout = home, timeout
        self.folders: list[RunFolder] = []  # of its runs so far
        self.progress = Progress()
        self.has_forked = False  # whether any run so far was a fork, and not a real start
        self._may_download = False
        self.notes: list[str] = []  # for the verdict
        path = f"{_shims(home / 'bin')}:{variables.get('PATH', '')}"
        self._variables = {**variables, "PYTHONPATH": startup.python_path(), "PATH": path}

    def run(
        self,
        line: str,
        plan: Plan,
        who: str,
        purpose: str = "",
        when_stopped: Callback | None = None,
        when_ended: Callback | None = None,
        *,
        fresh: bool = False,
    ) -> RunFolder:
        """Raises `CannotJudge` unless it took a step, and then ended well or was ended.

        `when_stopped` is called if its ranks have taken their steps and wait. `when_ended` is
        called in any case, while the files that it wrote are still there. `fresh` forces a
        real start: forks share what Python draws as it starts, such as the seed of its hashes.
        """
        folder = RunFolder(self._home / f"run-{len(self.folders) + 1}")
        folder.create(plan)
        self.folders.append(folder)
        output = folder.path / "output"
        variables = self._variables | {WATCHED: str(folder.path), "PYTHONUNBUFFERED": "1"}
        variables |= uploads.variables(
            plan.is_baseline, folder.path, may_download=self._may_download
        )
        if plan.is_baseline:  # a baseline's races do not change what it computes here
            variables[races.SWITCH] = "0"
        with open(output, "wb", opener=for_the_owner) as file:
            sandbox = Sandbox(line, folder.sandbox, self._home, variables, file)
        try:
            try:
                problem, stacks = self._wait(sandbox, folder, plan, who + purpose)
                if when_stopped and folder.is_finished():
                    when_stopped(folder, sandbox)
            finally:
                sandbox.end()
                kill_descendants()
                self.progress.end_line()
            was_full = failures.full_disk(self._home)
            if when_ended:
                when_ended(folder, sandbox)
        finally:
            discard(folder.sandbox)
        refusal = folder.told("refusal") or (not folder.is_finished() and sandbox.refusal)
        if refusal:
            raise CannotJudge(f"{who}: {refusal}")
        if not (problem := problem or _why_no_step(folder)):
            return folder
        text = failures.end_of(output)
        if plan.is_baseline and not self._may_download and uploads.needed_the_hub(text):
            self._may_download = True
            self.notes.append("the baseline failed with the hub offline, so it could download")
            return self.run(line, plan, who, purpose, fresh=fresh)
        if full := was_full or failures.full_disk(self._home, text):
            raise CannotJudge(f"{who} failed, as {full}")
        lines = failures.last_lines(text, is_emulated=EMULATED in variables)
        raise CannotJudge(f"{who} {problem}{lines}{stacks}")

    def _wait(self, sandbox: Sandbox, folder: RunFolder, plan: Plan, title: str) -> tuple[str, str]:
        """Returns what went wrong, if anything did, and the ranks' stacks if they hung."""
        deadline = time.monotonic() + self._timeout
        watch = HangWatch(folder, sandbox.process.pid)
        while True:
            status = sandbox.process.poll()
            if folder.is_finished() or folder.told("refusal") or status == 0:
                return "", ""
            if status is not None:
                if watch.stacks:
                    return f"hung, and then failed with exit status {status}", watch.stacks
                return f"failed with exit status {status}", ""
            done = folder.progress()
            if watch.hangs(done.attempts):
                idle = f"no rank has done anything for {watch.idle_seconds:.0f} s"
                watch.take_stacks()
                return f"hung after {done.steps} steps: {idle}", watch.stacks
            if time.monotonic() > deadline:
                problem = (
                    f"was ended after {self._timeout:g} s and {done.steps} steps (see --timeout)"
                )
                watch.take_stacks()
                waited = watch.seconds_without_a_step
                if watch.stacks and waited > SECONDS_UNTIL_STACKS:
                    problem += f": a rank hung, or took over {waited:.0f} s for a step"
                return problem, watch.stacks
            stage = "starting"
            if done.attempts:
                stage = f"step {done.steps}"
                if done.steps <= plan.steps:
                    stage += f" of {plan.steps}"
            if disk := folder.told("disk"):
                stage += f" (recordings will take {disk})"
            self.progress.show(title, stage)
            time.sleep(POLL_SECONDS)

    def enter_a_sandbox(self) -> None:
        """Before this process runs the user's code itself. No command can be run after that."""
        folder = self._home / "supervisor"
        folder.mkdir(mode=0o700)
        with open(os.devnull, "wb") as nowhere:
            sandbox = Sandbox(
                "exec sleep 1000000", folder / "sandbox", self._home, os.environ, nowhere
            )
        try:
            sandbox.take_in_this_thread()
        except OSError as error:
            raise CannotJudge(f"the optimizer cannot be replayed in a sandbox: {error}") from None


def _shims(folder: Path) -> Path:
    """For a command that sets PYTHONPATH itself, and so would not be watched, and for `srun`."""
    folder.mkdir(mode=0o700)
    for name in (*_PROGRAMS, f"python3.{sys.version_info.minor}", "srun"):
        if program := shutil.which(name):
            words = [str(Path(program).absolute())]
            if name == "srun":
                words[:0] = python_calling("harness.sandbox.control", "run_srun()")
            (folder / name).touch(mode=0o700)
            (folder / name).write_text(
                _SHIM.format(startup=shlex.quote(startup.FOLDER), program=shlex.join(words))
            )
    return folder


def _why_no_step(folder: RunFolder) -> str:
    attempts, steps = folder.progress()
    if steps:
        return ""
    if attempts:
        return f"skipped all of its {attempts} optimizer steps, as after an overflow"
    return "took no step of a torch optimizer in a Python that could be watched"
