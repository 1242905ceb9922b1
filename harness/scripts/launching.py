"""Runs one command under watch, and ends all of its processes once it has taken its steps."""

import collections
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from harness import startup
from harness.emulated import races
from harness.judge.verdict import CannotJudge
from harness.ranks.descendants import kill_descendants
from harness.scripts.folder import Plan, RunFolder, for_the_owner
from harness.scripts.progress import Progress
from harness.startup.imports import WATCHED

POLL_SECONDS = 0.02
LAST_LINES = 15
LAST_BYTES = 2**16
_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed", "colossalai")
_SHIM = """#!/bin/sh
case "$PYTHONPATH:" in
{startup}:*) ;;
*) export PYTHONPATH={startup}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {program} "$@"
"""
_NO_GPU = ("not compiled with CUDA", "NCCL built in", "no NVIDIA driver", "No CUDA GPUs")


class Launcher:
    def __init__(self, home: Path, variables: Mapping[str, str], timeout: float) -> None:
        self._home, self._timeout = home, timeout
        self.folders: list[RunFolder] = []  # of its runs so far
        self.progress = Progress()
        path = f"{_shims(home / 'bin')}:{variables.get('PATH', '')}"
        self._variables = {**variables, "PYTHONPATH": startup.python_path(), "PATH": path}

    def run(self, line: str, plan: Plan, who: str, purpose: str = "") -> RunFolder:
        """Raises `CannotJudge` unless it took a step, and then ended well or was ended."""
        folder = RunFolder(self._home / f"run-{len(self.folders) + 1}")
        folder.create(plan)
        self.folders.append(folder)
        output = folder.path / "output"
        variables = self._variables | {WATCHED: str(folder.path), "PYTHONUNBUFFERED": "1"}
        if plan.forced:  # a baseline's races do not change what it computes here
            variables[races.SWITCH] = "0"
        with open(output, "wb", opener=for_the_owner) as file:
            process = subprocess.Popen(
                line,
                shell=True,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            problem = self._wait(process, folder, plan, who + purpose)
        finally:
            kill_descendants()
            self.progress.end_line()
        if refusal := folder.told("refusal"):
            raise CannotJudge(f"{who}: {refusal}")
        if problem := problem or _why_no_step(folder):
            raise CannotJudge(f"{who} {problem}{_last_lines(output)}")
        return folder

    def _wait(
        self, process: subprocess.Popen[bytes], folder: RunFolder, plan: Plan, title: str
    ) -> str:
        deadline = time.monotonic() + self._timeout
        while True:
            status = process.poll()
            if folder.is_finished() or folder.told("refusal"):
                return ""
            if status is not None:
                return f"failed with exit status {status}" * bool(status)
            done = folder.progress()
            if time.monotonic() > deadline:
                return f"was ended after {self._timeout:g} s and {done.steps} steps (see --timeout)"
            disk = folder.told("disk")
            stage = f"step {done.steps} of {plan.steps}" if done.attempts else "starting"
            self.progress.show(title, stage + f" (recordings will take {disk})" * bool(disk))
            time.sleep(POLL_SECONDS)


def _shims(folder: Path) -> Path:
    """For a command that sets PYTHONPATH itself, and so would not be watched."""
    folder.mkdir(mode=0o700)
    for name in (*_PROGRAMS, f"python3.{sys.version_info.minor}"):
        if program := shutil.which(name):
            words = {"startup": startup.FOLDER, "program": str(Path(program).absolute())}
            (folder / name).touch(mode=0o700)
            (folder / name).write_text(
                _SHIM.format(**{k: shlex.quote(v) for k, v in words.items()})
            )
    return folder


def _why_no_step(folder: RunFolder) -> str:
    attempts, steps = folder.progress()
    if steps:
        return ""
    if attempts:
        return f"skipped all of its {attempts} optimizer steps, as after an overflow"
    return "took no step of a torch optimizer in a Python that could be watched"


def _last_lines(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - LAST_BYTES))
        text = file.read().decode(errors="replace")
    # What a launcher adds after a rank's error says nothing of its cause.
    cause = text.partition("torch/distributed/elastic/multiprocessing/api.py")[0]
    cause = cause if cause == text else cause.rpartition("\n")[0]
    lines = collections.deque(filter(str.strip, (cause or text).splitlines()), LAST_LINES)
    shown = "".join(f"\n  | {line[:500]}" for line in lines)
    hint = "\nIt needs a GPU: --backend emulated runs it without one." * any(
        w in text for w in _NO_GPU
    )
    return f". Its last lines:{shown}{hint}" if lines else ", and printed nothing"
