"""The process that runs and judges the commands. All of their processes are its descendants."""

import importlib
import os
import pickle
import shutil
import signal
import threading
import traceback
import warnings
from pathlib import Path

from harness.emulated.race import described, merged
from harness.judge.verdict import CannotJudge
from harness.ranks.descendants import adopt_orphans, kill_descendants
from harness.scripts.comparison import Comparison
from harness.scripts.folder import Plan, for_the_owner
from harness.scripts.launching import Launcher
from harness.scripts.result import ScriptResult
from harness.termination import die_with_parent, sigterm_interrupts

# A loss scale that starts at 2**32 halves about this often before a step fits.
MOST_SKIPPED = 40
_JUDGE = "harness.scripts.judging.whole_run"


def main(home: Path) -> None:
    """Reads `comparison` in that folder, and writes `outcome`: a result, or why there is none."""
    adopt_orphans()
    try:
        with sigterm_interrupts():
            die_with_parent(signal.SIGTERM)
            outcome = _outcome(pickle.loads((home / "comparison").read_bytes()), home)
    except KeyboardInterrupt:
        kill_descendants()
        shutil.rmtree(home, ignore_errors=True)
    else:
        for folder in home.glob("run-*"):
            shutil.rmtree(folder)
        with open(home / "outcome", "wb", opener=for_the_owner) as file:
            pickle.dump(outcome, file)
    os._exit(0)  # torch may be half imported


def _outcome(comparison: Comparison, home: Path) -> ScriptResult | str:
    launcher = Launcher(home, dict(os.environ), comparison.timeout)
    warnings.simplefilter("ignore")
    importing = threading.Thread(target=_import_the_judge, daemon=True)
    importing.start()
    plan = Plan(
        steps=comparison.steps,
        attempts=comparison.steps + MOST_SKIPPED,
        gradient_runs=3 if comparison.baseline else 1,
        without_dropout=comparison.baseline is not None,
    )
    try:
        folder = launcher.run(comparison.command, plan, "the command")
        importing.join()
        return importlib.import_module(_JUDGE).judge(comparison, folder, launcher)
    except CannotJudge as error:
        found = merged(race for folder in launcher.folders for _, race in folder.races())
        return f"{error}\nEven so, it has a {described(found)}" if found else str(error)
    except Exception:
        return f"shardcheck itself failed:\n{traceback.format_exc()}"


def _import_the_judge() -> None:
    """While the command runs. An optimizer imports torch's compiler as it is built."""
    for module in (_JUDGE, "torch._dynamo"):
        importlib.import_module(module)
