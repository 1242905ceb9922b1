"""Runs one command in a sandbox and under watch, and ends it once it has taken its steps."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from harness import startup
from harness.emulated import races
from harness.events.log import for_the_owner
from harness.judge.verdict import CannotJudge
from harness.ranks.descendants import kill_descendants
from harness.sandbox.control import Sandbox, discard, python_calling
from harness.scripts import failures, uploads
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.hangs import SECONDS_UNTIL_STACKS, HangWatch
from harness.scripts.progress import Progress
from harness.scripts.warm import WarmBaseline, can_pause, holds_a_port
from harness.scripts.watching.refusing import REFUSAL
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


class _Ending(NamedTuple):
    """How a run ended."""

    problem: str = ""  # such as "failed with exit status 1"; empty if all went well
    stacks: str = ""  # of the ranks, if they hung
    timed_out: bool = False


class Launcher:
    """Runs the commands of one comparison, one after the other. It must be closed."""

    def __init__(self, home: Path, variables: Mapping[str, str], timeout: float) -> None:
        self.folders: list[RunFolder] = []  # of its runs so far
        self.progress = Progress()
        self.notes: list[str] = []  # for the verdict
        self.has_forked = False  # whether any run so far was a fork, and not a real start
        self._home = home
        self._timeout = timeout
        self._may_download = False
        self._warm: WarmBaseline | None = None
        self._warm_starts = 0
        self._not_to_fork: set[str] = set()  # lines with which that has failed
        path = f"{_make_shims(home / 'bin')}:{variables.get('PATH', '')}"
        self._variables = {**variables, "PYTHONPATH": startup.python_path(), "PATH": path}

    def prepare_baseline(self, line: str) -> None:
        """Lets it import its libraries while the command runs."""
        if can_pause(line) and not holds_a_port(line):
            self._warm_baseline(line)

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

        A baseline is forked where that can be done. `fresh` forces a real start: forks share what
        Python draws as it starts, such as the seed of its hashes.

        The callbacks are for the command. `when_stopped` is called if its ranks have taken their
        steps and wait. `when_ended` is called in any case, while its files are still there.
        """
        may_fork = plan.is_baseline and not fresh and line not in self._not_to_fork
        if may_fork and can_pause(line):
            folder = self._run_a_fork(line, plan, who, purpose)
        else:
            folder = self._run_afresh(line, plan, who, purpose, when_stopped, when_ended)
        return folder or self.run(line, plan, who, purpose, fresh=fresh)

    def close(self) -> None:
        """Ends the paused baseline, if there is one."""
        if self._warm:
            warm, self._warm = self._warm, None
            warm.close()
            kill_descendants()

    def enter_a_sandbox(self) -> None:
        """Before this process runs the user's code itself. No command can be run after that."""
        self.close()
        folder = self._home / "supervisor"
        folder.mkdir(mode=0o700)
        with open(os.devnull, "wb") as nowhere:
            sandbox = Sandbox(
                "exec sleep 1000000",
                folder=folder / "sandbox",
                shared=self._home,
                variables=os.environ,
                output=nowhere,
            )
        try:
            sandbox.take_in_this_thread()
        except OSError as error:
            raise CannotJudge(f"the optimizer cannot be replayed in a sandbox: {error}") from None

    def _run_a_fork(self, line: str, plan: Plan, who: str, purpose: str) -> RunFolder | None:
        """Returns None if the run is to be tried again. A real start then says what is wrong."""
        warm = self._warm_baseline(line)
        folder = self._new_folder(plan)
        warm.begin_run(self._variables_of(folder, is_baseline=True))
        try:
            ending = self._wait(warm.poll, warm.sandbox, folder, plan, title=who + purpose)
        finally:
            self.progress.end_line()
        warm.end_run()
        if refusal := folder.told(REFUSAL):
            raise CannotJudge(f"{who}: {refusal}")
        if not (ending.problem or warm.has_failed or _why_no_step(folder)):
            self.has_forked = True
            return folder
        output = failures.end_of(warm.output)
        self.close()
        if ending.timed_out:
            raise self._failure(who, ending, output)
        if not self._allow_downloads(output):
            self._not_to_fork.add(line)
        shutil.rmtree(folder.tensors)
        return None

    def _run_afresh(
        self,
        line: str,
        plan: Plan,
        who: str,
        purpose: str,
        when_stopped: Callback | None,
        when_ended: Callback | None,
    ) -> RunFolder | None:
        """Returns None if the run is to be tried again."""
        if self._warm and holds_a_port(self._warm.line):
            self.close()
        folder = self._new_folder(plan)
        with open(folder.path / "output", "wb", opener=for_the_owner) as file:
            sandbox = Sandbox(
                line,
                folder=folder.sandbox,
                shared=self._home,
                variables=self._variables_of(folder, plan.is_baseline),
                output=file,
            )
        try:
            try:
                ending = self._wait(sandbox.process.poll, sandbox, folder, plan, who + purpose)
                if when_stopped and folder.is_finished():
                    when_stopped(folder, sandbox)
            finally:
                sandbox.end()
                kill_descendants(spared=self._warm.sandbox.process.pid if self._warm else None)
                self.progress.end_line()
            full_disk = failures.full_disk(self._home)  # before its files make room
            if when_ended:
                when_ended(folder, sandbox)
        finally:
            discard(folder.sandbox)

        refusal = folder.told(REFUSAL)
        if not refusal and not folder.is_finished():
            refusal = sandbox.refusal
        if refusal:
            raise CannotJudge(f"{who}: {refusal}")
        problem = ending.problem or _why_no_step(folder)
        if not problem:
            return folder
        output = failures.end_of(folder.path / "output")
        if plan.is_baseline and self._allow_downloads(output):
            return None
        if full_disk := full_disk or failures.full_disk(self._home, output):
            raise CannotJudge(f"{who} failed, as {full_disk}")
        raise self._failure(who, ending._replace(problem=problem), output)

    def _warm_baseline(self, line: str) -> WarmBaseline:
        if self._warm is None or self._warm.line != line:
            self.close()
            self._warm_starts += 1
            folder = RunFolder(self._home / f"warm-{self._warm_starts}")
            folder.create(Plan(steps=0, most_attempts=0, is_baseline=True))
            self._warm = WarmBaseline(line, folder, self._variables_of(folder, is_baseline=True))
        return self._warm

    def _new_folder(self, plan: Plan) -> RunFolder:
        folder = RunFolder(self._home / f"run-{len(self.folders) + 1}")
        folder.create(plan)
        self.folders.append(folder)
        return folder

    def _variables_of(self, folder: RunFolder, is_baseline: bool) -> dict[str, str]:
        variables = self._variables | {WATCHED: str(folder.path), "PYTHONUNBUFFERED": "1"}
        variables |= uploads.variables(is_baseline, folder.path, may_download=self._may_download)
        if is_baseline:  # a baseline's races do not change what it computes here
            variables[races.SWITCH] = "0"
        return variables

    def _allow_downloads(self, output: str) -> bool:
        """If a baseline with this output has failed for being offline. Returns whether it has."""
        if self._may_download or not uploads.needed_the_hub(output):
            return False
        self._may_download = True
        self.notes.append("the baseline failed with the hub offline, so it could download")
        self.close()  # the hub's library reads its variable as it is imported
        return True

    def _failure(self, who: str, ending: _Ending, output: str) -> CannotJudge:
        lines = failures.last_lines(output, is_emulated=EMULATED in self._variables)
        return CannotJudge(f"{who} {ending.problem}{lines}{ending.stacks}")

    def _wait(
        self,
        exit_status: Callable[[], int | None],
        sandbox: Sandbox,
        folder: RunFolder,
        plan: Plan,
        title: str,
    ) -> _Ending:
        deadline = time.monotonic() + self._timeout
        watch = HangWatch(folder, sandbox)
        while True:
            status = exit_status()
            if folder.is_finished() or folder.told(REFUSAL) or status == 0:
                return _Ending()
            if status is not None:
                if watch.stacks:
                    return _Ending(f"hung, and then failed with exit status {status}", watch.stacks)
                return _Ending(f"failed with exit status {status}")
            done = folder.progress()
            if watch.hangs(done.attempts):
                idle = f"no rank has done anything for {watch.idle_seconds:.0f} s"
                watch.take_stacks()
                return _Ending(f"hung after {done.steps} steps: {idle}", watch.stacks)
            if time.monotonic() > deadline:
                return self._time_out(watch, done.steps)
            stage = "starting"
            if done.attempts:
                stage = f"step {done.steps}"
                if done.steps <= plan.steps:
                    stage += f" of {plan.steps}"
            if disk := folder.told("disk"):
                stage += f" (recordings will take {disk})"
            self.progress.show(title, stage)
            time.sleep(POLL_SECONDS)

    def _time_out(self, watch: HangWatch, steps: int) -> _Ending:
        problem = f"was ended after {self._timeout:g} s and {steps} steps (see --timeout)"
        watch.take_stacks()
        waited = watch.seconds_without_a_step
        if watch.stacks and waited > SECONDS_UNTIL_STACKS:
            problem += f": a rank hung, or took over {waited:.0f} s for a step"
        return _Ending(problem, watch.stacks, timed_out=True)


def _make_shims(folder: Path) -> Path:
    """For a command that sets PYTHONPATH itself, and so would not be watched, and for `srun`."""
    folder.mkdir(mode=0o700)
    for name in (*_PROGRAMS, f"python3.{sys.version_info.minor}", "srun"):
        if program := shutil.which(name):
            words = [str(Path(program).absolute())]
            if name == "srun":
                words = python_calling("harness.sandbox.control", "run_srun()") + words
            (folder / name).touch(mode=0o700)
            (folder / name).write_text(
                _SHIM.format(startup=shlex.quote(startup.FOLDER), program=shlex.join(words))
            )
    return folder


def _why_no_step(folder: RunFolder) -> str:
    done = folder.progress()
    if done.steps:
        return ""
    if done.attempts:
        return f"skipped all of its {done.attempts} optimizer steps, as after an overflow"
    return "took no step of a torch optimizer in a Python that could be watched"
