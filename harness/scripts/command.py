"""Runs the user's command so that each of its launches takes its steps.

A launch is stopped after `--steps`, as it may be a training of a million. But the command may be
`train --save && train --resume`, or a shell script that does the same, and then the first launch
must run to its end. Whether anything follows is found by a dry run: the stopped ranks exit as if
all were done, and the sandbox notes the programs that would be started next, without running them.
If one is a Python, the command runs again, and that launch may go on. So it does if the shell's
text has a second launch behind a condition, which may wait for a checkpoint that is not there yet.
"""

import contextlib
import math
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from harness.scripts.comparison import MOST_STEPS, Comparison
from harness.scripts.folder import ANOTHER_LAUNCH, KEPT, MOST_SKIPPED, Plan, RunFolder
from harness.scripts.launching import Launcher, Sandboxes

MOST_LAUNCHES = 4  # that are given all their steps
DRY_RUN_SECONDS = 20
# Less is spent to reach what may only evaluate or convert, or never run: this many `--steps`.
PATIENCE_FOR_ANOTHER_SCRIPT = 10
_STARTS_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|colossalai|srun|uv|fabric")
_NAMED_FOR_TRAINING = re.compile(r"train|resum|tun(e|ing)|continu")
_CODE_THAT_TRAINS = re.compile(rb"\.(backward|step|fit)\(|[tT]rainer.*\.train\(")
_CONDITION = re.compile(r"(^|[\s;&|(])(if|while|until|test|\[\[?) ")
_LONGEST_SCRIPT = 2**20  # bytes that are read
_ONE_LAUNCH = re.compile(
    r"(\w+=\S* )*(srun ([^;&|`\n'\"]* )?)?(\S*/)?(torchrun|accelerate|deepspeed) [^;&|`\n]*"
)


@dataclass
class CommandRun:
    """The run that is judged, and what it left out."""

    folder: RunFolder
    saved_files: list[str]
    first_write: float = math.inf  # the time of the oldest file that it has written
    unreached: str = ""  # a program that follows the launch which was stopped
    unreached_trains: bool = False  # it is the same script again, or looks like a training


def run_command(comparison: Comparison, launcher: Launcher) -> CommandRun:
    plan = Plan(
        steps=comparison.steps,
        most_attempts=MOST_LAUNCHES * (comparison.steps + MOST_SKIPPED),
        gradient_runs=3 if comparison.wants_a_baseline else 1,
        without_dropout=comparison.wants_a_baseline,
    )
    run = _run_once(comparison, launcher, plan, purpose="")
    while run.unreached and len(plan.longer_launches) < MOST_LAUNCHES - 1:
        first_step = run.folder.stopped_launch().first_step
        steps = _steps_to_reach_the_next_launch(run, plan, first_step)
        if first_step in plan.longer_launches or steps <= plan.steps:
            break
        plan = replace(
            plan,
            longer_launches={**plan.longer_launches, first_step: steps + 1},
            most_attempts=plan.most_attempts + steps,
        )
        shutil.rmtree(run.folder.tensors)
        run = _run_once(comparison, launcher, plan, purpose=" again, to reach its next launch")
    return run


def _steps_to_reach_the_next_launch(run: CommandRun, plan: Plan, first_step: int) -> int:
    """The most that the stopped launch may take. The disk must hold the next launch's too."""
    steps = MOST_STEPS
    if not run.unreached_trains:
        steps = min(steps, PATIENCE_FOR_ANOTHER_SCRIPT * plan.steps)
    steps_that_fit = int(run.folder.told("steps_that_fit") or MOST_STEPS)
    return min(steps, steps_that_fit - first_step - plan.steps)


def _run_once(comparison: Comparison, launcher: Launcher, plan: Plan, purpose: str) -> CommandRun:
    saved_files: list[str] = []
    following: list[str] = []
    write_times: list[float] = []

    def look_ahead(folder: RunFolder, sandboxes: Sandboxes) -> None:
        if not _ONE_LAUNCH.fullmatch(comparison.command):
            following.extend(_what_follows(folder, sandboxes))

    def read_files(folder: RunFolder, sandboxes: Sandboxes) -> None:
        written = {path: at for files in sandboxes.files() for path, at in files.written.items()}
        for path, location in written.items():
            if _first_bytes(location, 1) and not path.endswith((".log", ".pyc")):
                write_times.append(os.path.getmtime(location))
            if _holds_tensors(location):
                saved_files.append(_shown(path))
        if comparison.keep:
            kept = folder.path.parent / KEPT
            shutil.rmtree(kept, ignore_errors=True)  # from an earlier run of the command
            for files in sandboxes.files():
                files.keep(kept)

    folder = launcher.run(
        comparison.command,
        plan,
        who="the command",
        purpose=purpose,
        when_stopped=look_ahead,
        when_ended=read_files,
    )
    run = CommandRun(folder, saved_files, first_write=min(write_times, default=math.inf))
    if not folder.is_finished():  # it came to its own end
        return run
    stopped = folder.stopped_launch()
    if stopped.script in map(os.path.basename, following):
        run.unreached = stopped.script
        run.unreached_trains = True
    elif following:
        scripts = [word for word in following if word.endswith(".py")]
        run.unreached = os.path.basename((scripts or following)[0])
        run.unreached_trains = any(map(_looks_like_a_training, scripts))
    elif stopped.first_step == 1 and _may_launch_again(comparison.command, stopped.script):
        run.unreached = stopped.script
    return run


def _looks_like_a_training(script: str) -> bool:
    is_named_so = _NAMED_FOR_TRAINING.search(os.path.basename(script))
    return bool(is_named_so or _CODE_THAT_TRAINS.search(_first_bytes(script, _LONGEST_SCRIPT)))


def _may_launch_again(command: str, script: str) -> bool:
    """Whether the command, or a shell script that it names, has a condition and two launches."""
    files = re.findall(r"[\w./-]+\.(?:sh|bash|slurm|sbatch)\b", command)
    texts = [_first_bytes(file, _LONGEST_SCRIPT).decode(errors="replace") for file in files]
    text = re.sub(r"(?m)^\s*#.*", "", "\n".join([command, *texts]))
    launches = re.findall(rf"(?<![\w.-]){re.escape(script)}(?![\w.-])", text)
    return len(launches) > 1 and _CONDITION.search(text) is not None


def _what_follows(folder: RunFolder, sandboxes: Sandboxes) -> list[str]:
    """The words of the Python programs that would run after the stopped launch."""
    sandboxes.dry_run(folder, DRY_RUN_SECONDS)
    if script := folder.told(ANOTHER_LAUNCH):  # which was forked, and is no program of its own
        return [script]
    following = []
    for files in sandboxes.files():
        for file, *words in files.programs_not_run:
            if _is_python(file, words):
                following += words
    return following


def _is_python(file: str, words: list[str]) -> bool:
    if any(_STARTS_PYTHON.fullmatch(os.path.basename(word)) for word in words):
        return True
    return bool(re.match(rb"#!.*python", _first_bytes(file, 200)))


def _first_bytes(file: str, count: int) -> bytes:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read(count)
    return b""


def _holds_tensors(file: str) -> bool:
    """Whether it begins as the files of torch, pickle, NumPy, HDF5 or safetensors do."""
    start = _first_bytes(file, 10)
    if start.startswith((b"PK\x03\x04", b"\x80", b"\x93NUMPY", b"\x89HDF")):
        return True
    return start[4:] == b'\0\0\0\0{"'  # safetensors has the length of its JSON in eight bytes


def _shown(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
