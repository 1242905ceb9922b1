"""The process that runs and judges the commands. All of their processes are its descendants.

It starts the command before it has torch, and imports the judge while the command runs.
"""

import functools
import gc
import importlib
import os
import pickle
import shutil
import signal
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from harness.emulated.race import described, merged
from harness.events.log import for_the_owner
from harness.judge.verdict import CannotJudge
from harness.ranks.descendants import adopt_orphans
from harness.scripts.command import run_command
from harness.scripts.comparison import NO_BASELINE, Comparison
from harness.scripts.deriving.starts import likely_baseline
from harness.scripts.failures import explained, full_disk
from harness.scripts.launching import Launcher
from harness.termination import die_with_parent, sigterm_interrupts

if TYPE_CHECKING:
    from harness.scripts.result import ScriptResult

_JUDGE = "harness.scripts.judging"


def main(home: Path) -> None:
    """Reads `comparison` in that folder, and writes `outcome`: a result, or why there is none."""
    adopt_orphans()
    try:
        with sigterm_interrupts():
            die_with_parent(signal.SIGTERM)
            outcome = _outcome(pickle.loads((home / "comparison").read_bytes()), home)
    except KeyboardInterrupt:
        shutil.rmtree(home, ignore_errors=True)
    else:
        for folder in home.glob("run-*"):
            shutil.rmtree(folder)
        with open(home / "outcome", "wb", opener=for_the_owner) as file:
            pickle.dump(outcome, file)
    os._exit(0)  # torch may be half imported


def _outcome(comparison: Comparison, home: Path) -> "ScriptResult | str":
    launcher = Launcher(home, dict(os.environ), comparison.timeout)
    warnings.simplefilter("ignore")
    importing = threading.Thread(target=_import_the_judge, daemon=True)
    try:
        if comparison.baseline is None:
            launcher.guess_baseline = functools.partial(likely_baseline, comparison.command)
        elif comparison.baseline != NO_BASELINE:
            launcher.prepare_baseline(comparison.baseline)
        importing.start()
        run = run_command(comparison, launcher)
        launcher.guess_baseline = None
        importing.join()
        return importlib.import_module(_JUDGE).judge(comparison, run, launcher)
    except CannotJudge as error:
        races = merged(race for folder in launcher.folders for _, race in folder.races())
        if races:
            return f"{error}\nEven so, it has a {described(races)}"
        return str(error)
    except Exception as error:
        return full_disk(home) or explained(error, "shardcheck itself failed")
    finally:
        launcher.close()


def _import_the_judge() -> None:
    """While the command runs. Imports leave little garbage, and looking for it slows them."""
    gc.disable()
    try:
        importlib.import_module(_JUDGE)
    finally:
        gc.freeze()
        gc.enable()
