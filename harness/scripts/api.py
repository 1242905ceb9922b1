"""`harness.compare`, and the way from any caller to the supervisor and back."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import harness
from harness.events.log import for_the_owner
from harness.judge.verdict import CannotJudge
from harness.ledger.files import built_in_files, read_ledgers
from harness.ranks import BackendUnavailable, resolve_backend, settings
from harness.ranks.devices import device_variables
from harness.run.result import announce
from harness.sandbox.control import discard
from harness.scripts.comparison import STEPS, TIMEOUT, Comparison, shell_line
from harness.scripts.failures import full_disk
from harness.scripts.folder import KEPT
from harness.scripts.launching import with_shims
from harness.scripts.machines.lines import agents_of
from harness.scripts.machines.meeting import Agent
from harness.scripts.machines.pulse import POLL_SECONDS
from harness.scripts.result import ScriptResult
from harness.startup.imports import WATCHED
from harness.termination import sigterm_interrupts

# Not -m, which would put the user's folder before the standard library.
_SUPERVISOR = """
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
from pathlib import Path
from harness.scripts.supervisor import main
main(Path(sys.argv[2]))
"""


def compare(
    command: str | Sequence[str],
    baseline: str | Sequence[str] | None = None,
    steps: int = STEPS,
    *,
    backend: str | None = None,
    timeout: float = TIMEOUT,
    keep: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    nodes: int | None = None,
) -> ScriptResult:
    """Judges the first optimizer steps of a training command, and raises `Divergence` on a fault.

    A command is a line for the shell, or a list of words. The baseline is the same training
    without the thing in doubt. If it is left out it is derived, and "none" asks for only the checks
    that need none. Without a `backend`, the run's own holds. What the command
    writes is discarded, unless there is a folder to `keep` it in. `layout` is the
    "file.py:function" that says how it cuts its tensors, if they cannot be placed without it.
    """
    __tracebackhide__ = True
    comparison = Comparison(
        command=shell_line(command),
        baseline=None if baseline is None else shell_line(baseline),
        steps=steps,
        backend=backend or settings.backend,
        timeout=timeout,
        keep=None if keep is None else Path(keep),
        layout=layout,
        nodes=nodes,
    )
    result = run_comparison(comparison)
    result.require_agreement()
    return result


def backend_of(comparison: Comparison) -> str:
    try:
        with settings.overridden(backend=comparison.backend):
            return resolve_backend()
    except BackendUnavailable as error:
        raise CannotJudge(str(error)) from None


def run_comparison(comparison: Comparison) -> ScriptResult:
    __tracebackhide__ = True
    backend = backend_of(comparison)
    variables = {name: value for name, value in os.environ.items() if name != WATCHED}
    if comparison.backend != "auto":
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        variables |= device_variables(backend)
        if visible and backend == "emulated":
            variables["CUDA_VISIBLE_DEVICES"] = visible
    try:
        folder = tempfile.TemporaryDirectory(prefix="shardcheck-", ignore_cleanup_errors=True)
    except OSError as error:
        raise CannotJudge(f"no scratch folder can be made: {error}. Set TMPDIR") from None
    with sigterm_interrupts(), folder as home:
        outcome = _on_all_nodes(comparison, Path(home), variables)
        if comparison.keep and Path(home, KEPT).exists():
            _deliver(Path(home, KEPT), comparison.keep)
    if isinstance(outcome, str):
        raise CannotJudge(comparison.masked(outcome))
    if outcome.verdict.findings:
        outcome = outcome.with_known_bugs(read_ledgers(built_in_files()))
    announce(outcome.record)
    return outcome


def _deliver(files: Path, folder: Path) -> None:
    """Only after the last run, or the baseline would find them."""
    try:
        shutil.copytree(files, folder, symlinks=True, copy_function=shutil.move, dirs_exist_ok=True)
    except OSError as error:
        raise CannotJudge(f"the command's files cannot be kept in {folder}: {error}") from None


def _on_all_nodes(
    comparison: Comparison, home: Path, variables: dict[str, str]
) -> ScriptResult | str:
    agents = comparison.nodes or agents_of(comparison.command, variables)
    if agents == 1:
        return _supervised(comparison, home, variables)
    with Agent(comparison, agents, home) as agent:
        if agent.leads:
            outcome = _supervised(comparison, home, variables, agent)
            if not (home / "outcome").exists():
                raise CannotJudge(outcome)
            agent.conclude()
            return outcome
        # The leader's folder is this user's, and closed to all others.
        leaders_home = agent.follow(with_shims(variables, home))
        outcome = pickle.loads((leaders_home / "outcome").read_bytes())
        return outcome if isinstance(outcome, str) else replace(outcome, is_a_copy=True)


def _supervised(
    comparison: Comparison, home: Path, variables: dict[str, str], agent: Agent | None = None
) -> ScriptResult | str:
    with open(home / "comparison", "wb", opener=for_the_owner) as file:
        pickle.dump(comparison, file)
    installation = str(Path(harness.__file__).parents[1])
    with subprocess.Popen(
        [sys.executable, "-c", _SUPERVISOR, installation, str(home)],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,  # what a script's own optimizer prints
        start_new_session=True,
    ) as supervisor:
        try:
            while agent and supervisor.poll() is None:
                agent.require_all()
                time.sleep(POLL_SECONDS)
            supervisor.wait()
        finally:
            supervisor.terminate()
            while supervisor.returncode is None:  # a second Ctrl-C must not leave it behind
                with contextlib.suppress(KeyboardInterrupt):
                    supervisor.wait()
            for sandbox in home.glob("*/sandbox"):  # in case the supervisor was killed
                discard(sandbox)
    if not (home / "outcome").exists():
        return (
            full_disk(home)
            or f"the judging process ended with status {supervisor.returncode}: is memory short?"
        )
    return pickle.loads((home / "outcome").read_bytes())
