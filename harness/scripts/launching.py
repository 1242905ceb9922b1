"""Runs one command in a sandbox and under watch, and ends it once it has taken its steps."""

import contextlib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from harness import startup
from harness.emulated import races
from harness.events import log
from harness.events.log import for_the_owner
from harness.judge.verdict import CannotJudge
from harness.ranks.descendants import kill_descendants
from harness.sandbox.control import Sandbox, SandboxFiles, discard, python_calling
from harness.scripts import failures, uploads
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.hangs import SECONDS_UNTIL_STACKS, HangWatch, hang_seconds
from harness.scripts.machines import lines
from harness.scripts.machines.meeting import LINE, Line, followers_in
from harness.scripts.machines.parts import OtherNodes
from harness.scripts.progress import Progress
from harness.scripts.warm import WarmBaseline, can_pause, holds_a_port
from harness.scripts.watching.refusing import DRY_RUN, REFUSAL
from harness.startup.imports import EMULATED, WATCHED

POLL_SECONDS = 0.02
SECONDS_FOR_UNSEEN_RANKS = 20  # to log a step, once others have taken all theirs
_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "colossalai")
_SHIM = """#!/bin/sh
case "$PYTHONPATH:" in
{startup}:*) ;;
*) export PYTHONPATH={startup}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {program} "$@"
"""

_UNSEEN = (
    "has ranks that took no step here, such as rank {rank}. If they are on other machines, start "
    "`shardcheck compare --nodes N` on each, with TMPDIR in a folder that they share"
)
_SEPARATE_FILES = "\nWhat one node writes is not seen on the others, as each has its own sandbox."


class Sandboxes(NamedTuple):
    """Those of one run."""

    here: Sandbox
    elsewhere: OtherNodes

    def files(self) -> list[SandboxFiles]:
        return [*self.elsewhere.sandboxes(), self.here]

    def dry_run(self, folder: RunFolder, seconds: float) -> None:
        """Lets the stopped ranks exit, and waits for the lines to end without running anything."""
        self.here.begin_dry_run()
        self.elsewhere.begin_dry_run()
        folder.tell(DRY_RUN, "yes")
        deadline = time.monotonic() + seconds
        while self.here.process.poll() is None and time.monotonic() < deadline:
            self.elsewhere.poll()
            time.sleep(POLL_SECONDS)


Callback = Callable[[RunFolder, Sandboxes], None]


class _Ending(NamedTuple):
    """How a run ended."""

    problem: str = ""  # such as "failed with exit status 1"; empty if all went well
    stacks: str = ""  # of the ranks, if they hung
    timed_out: bool = False
    is_elsewhere: bool = False  # this machine's output does not tell why


class Launcher:
    """Runs the commands of one comparison, one after the other. It must be closed."""

    def __init__(self, home: Path, variables: Mapping[str, str], timeout: float) -> None:
        self.folders: list[RunFolder] = []  # of its runs so far
        self.progress = Progress()
        self.notes: list[str] = []  # for the verdict
        self.has_forked = False  # whether any run so far was a fork, and not a real start
        self.has_used_other_nodes = False
        # Asked while the command runs, until it gives a line, which is then prepared.
        self.guess_baseline: Callable[[RunFolder], str | None] | None = None
        self._is_trying = False
        self._home = home
        self._timeout = timeout
        self._may_download = False
        self._warm: WarmBaseline | None = None
        self._warm_starts = 0
        self._not_to_fork: set[str] = set()  # lines with which that has failed
        self._variables = with_shims(variables, home)
        self._followers = followers_in(home)

    def prepare_baseline(self, line: str) -> None:
        """Lets it import its libraries while the command runs."""
        if can_pause(line) and not holds_a_port(line) and not self._spans_nodes(line):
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
        if may_fork and can_pause(line) and not self._spans_nodes(line):
            folder = self._run_a_fork(line, plan, who, purpose)
        else:
            folder = self._run_afresh(line, plan, who, purpose, when_stopped, when_ended)
        return folder or self.run(line, plan, who, purpose, fresh=fresh)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """For lines that may well fail: a fork's failure counts, and no real start follows."""
        self._is_trying = True
        try:
            yield
        finally:
            self._is_trying = False

    def _spans_nodes(self, baseline: str) -> bool:
        agents = 1 + len(self._followers)
        return agents > 1 and lines.spans_nodes(baseline, agents, self._variables)

    def add_secrets(self, variables: Mapping[str, str]) -> None:
        """For all later runs. In this process's environment, they are masked wherever they show."""
        self._variables = {**self._variables, **variables}
        os.environ.update(variables)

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
        warm.begin_run(self._variables_of(folder, is_baseline=True), line)
        try:
            sandboxes = Sandboxes(warm.sandbox, OtherNodes(folder))
            ending = self._wait(warm.poll, sandboxes, folder, plan, title=who + purpose)
        finally:
            self.progress.end_line()
        warm.end_run()
        if refusal := folder.told(REFUSAL):
            raise CannotJudge(f"{who}: {refusal}")
        if not (ending.problem or warm.has_failed or _why_no_step(folder)):
            self.has_forked = True
            return folder
        output = failures.end_of(warm.output)
        is_its_own_fault = not (warm.has_failed or uploads.needed_the_hub(output))
        if self._is_trying and is_its_own_fault and not holds_a_port(line):
            problem = ending.problem or _why_no_step(folder)
            raise self._failure(who, ending._replace(problem=problem), output)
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
        is_on_all_nodes = plan.keeps_samples and bool(self._followers)  # as it is the command
        sandboxes = self._start(line, folder, plan.is_baseline and not is_on_all_nodes)
        sandbox, others = sandboxes
        ending = _Ending("was interrupted")
        try:
            try:
                ending = self._wait(sandbox.process.poll, sandboxes, folder, plan, who + purpose)
                if when_stopped and folder.is_finished():
                    when_stopped(folder, sandboxes)
            finally:
                try:
                    sandbox.hold_what_follows_srun()
                    loss = others.end(bool(ending.problem), wants_stacks=ending.timed_out)
                finally:
                    sandbox.end()
                    kill_descendants(spared=self._warm.sandbox.process.pid if self._warm else None)
                    self.progress.end_line()
            full_disk = failures.full_disk(self._home)  # before its files make room
            if when_ended:
                when_ended(folder, sandboxes)
        finally:
            for files in sandboxes.files():
                discard(files.folder)

        self.has_used_other_nodes |= bool(others)
        refusal = folder.told(REFUSAL)
        if not refusal and not folder.is_finished():
            refusal = next(filter(None, (files.refusal for files in sandboxes.files())), None)
        if refusal or loss:
            raise CannotJudge(f"{who}: {refusal or loss}")
        problem = ending.problem or _why_no_step(folder)
        if not problem:
            return folder
        output = failures.end_of(folder.path / "output")
        if plan.is_baseline and self._allow_downloads(output):
            return None
        if full_disk := full_disk or failures.full_disk(self._home, output):
            raise CannotJudge(f"{who} failed, as {full_disk}")
        ending = ending._replace(problem=problem, stacks=ending.stacks + others.stacks)
        raise self._failure(who, ending, output, others)

    def _start(self, line: str, folder: RunFolder, is_baseline: bool) -> Sandboxes:
        """On the other agents' nodes too, unless it is a baseline for one machine."""
        variables, followers = self._variables_of(folder, is_baseline), []
        if self._followers and (not is_baseline or self._spans_nodes(line)):
            added = dict(variables.items() - self._variables.items())
            folder.write(LINE, log.encode(Line(line, is_baseline, added)))
            variables, followers = self._variables | added, self._followers
        with open(folder.path / "output", "wb", opener=for_the_owner) as file:
            sandbox = Sandbox(
                line, folder=folder.sandbox, shared=self._home, variables=variables, output=file
            )
        return Sandboxes(sandbox, OtherNodes(folder, expected=followers))

    def _warm_baseline(self, line: str) -> WarmBaseline:
        if self._warm is None or not self._warm.serves(line):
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
        if is_baseline and self._followers:
            return lines.for_a_lone_process(variables)
        return variables

    def _allow_downloads(self, output: str) -> bool:
        """If a baseline with this output has failed for being offline. Returns whether it has."""
        if self._may_download or not uploads.needed_the_hub(output):
            return False
        self._may_download = True
        self.notes.append("the baseline failed with the hub offline, so it could download")
        self.close()  # the hub's library reads its variable as it is imported
        return True

    def _failure(
        self, who: str, ending: _Ending, output: str, others: OtherNodes | None = None
    ) -> CannotJudge:
        is_emulated = EMULATED in self._variables
        text = f"{who} {ending.problem}"
        if not ending.is_elsewhere:
            text += failures.last_lines(output, is_emulated)
        if others and (failure := others.failure()):
            report, path = failure
            theirs = failures.end_of(path)
            text += f"\nOn {report.host} it failed with exit status {report.status}"
            text += failures.last_lines(theirs, is_emulated)
            output += theirs
        if others and re.search(r"No such file|FileNotFoundError|does not exist", output):
            text += _SEPARATE_FILES
        return CannotJudge(text + ending.stacks)

    def _wait(
        self,
        exit_status: Callable[[], int | None],
        sandboxes: Sandboxes,
        folder: RunFolder,
        plan: Plan,
        title: str,
    ) -> _Ending:
        deadline = time.monotonic() + self._timeout
        watch, others = HangWatch(folder, sandboxes.here), sandboxes.elsewhere
        while True:
            status = exit_status()
            others.poll()
            if folder.is_finished() or folder.told(REFUSAL) or (status == 0 and others.succeeded):
                return _Ending()
            if status:
                if watch.stacks:
                    return _Ending(f"hung, and then failed with exit status {status}", watch.stacks)
                return _Ending(f"failed with exit status {status}")
            if loss := others.loss():
                return _Ending(f"was ended, as {loss}", is_elsewhere=True)
            if others.failure():
                return _Ending("failed on another node", is_elsewhere=True)
            if self.guess_baseline and (line := self.guess_baseline(folder)):
                self.guess_baseline = None
                self.prepare_baseline(line)
            done = folder.progress()
            hangs_here = watch.hangs(done.attempts) or (bool(others) and not watch.has_ranks)
            if hangs_here and others.all_hang and (watch.has_ranks or not others.have_ended):
                watch.take_stacks()
                idle = f"no rank has done anything for {hang_seconds(done.attempts):.0f} s"
                return _Ending(f"hung after {done.steps} steps: {idle}", watch.stacks)
            is_late = not others and watch.seconds_without_a_step > SECONDS_FOR_UNSEEN_RANKS
            if is_late and (unseen := folder.unseen_ranks()):
                return _Ending(_UNSEEN.format(rank=unseen[0]), is_elsewhere=True)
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


def with_shims(variables: Mapping[str, str], home: Path) -> dict[str, str]:
    """The variables that all runs on this machine start from."""
    path = f"{_make_shims(home / 'bin')}:{variables.get('PATH', '')}"
    return {**variables, "PYTHONPATH": startup.python_path(), "PATH": path}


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
