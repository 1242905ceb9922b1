"""Judge the first optimizer steps of a training command, unmodified."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

from harness.judge.verdict import CannotJudge
from harness.ranks.config import BACKEND_HELP, BACKENDS
from harness.results.record import Standing
from harness.results.run import Run, new_run_id
from harness.results.store import Store
from harness.scripts.comparison import STEPS, TIMEOUT, Comparison, shell_line
from harness.scripts.machines.lines import tasks_of_srun

SECONDS_FOR_THE_FIRST_TASK = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--baseline 'COMMAND'] [--steps N] [--backend NAME] [--timeout SECONDS] "
        "[--layout FILE.py:FUNCTION] [--nodes N] [--keep DIR] [--results DIR] -- COMMAND..."
    )
    parser.epilog = "exit status: 0 agrees, 1 diverges, 2 wrong usage, 125 cannot judge"
    add = parser.add_argument
    add(
        "--baseline",
        metavar="'COMMAND'",
        help="the same training without the thing in doubt: one process with the whole batch, "
        "or plain DDP on the same ranks; or none, for only the checks that need no baseline "
        "(default: derived from the command)",
    )
    add("--steps", type=int, default=STEPS, metavar="N", help=f"to judge (default: {STEPS})")
    add("--backend", choices=BACKENDS, default="auto", help=BACKEND_HELP)
    add(
        "--timeout",
        type=float,
        default=TIMEOUT,
        metavar="SECONDS",
        help=f"for each run of a command (default: {TIMEOUT:g})",
    )
    add(
        "--layout",
        metavar="FILE.py:FUNCTION",
        help="how the script cuts its tensors, if they cannot be placed in the baseline's",
    )
    add(
        "--nodes",
        type=int,
        metavar="N",
        help="how many nodes each run this command, with one TMPDIR (default: as --nnodes or "
        "srun says)",
    )
    add("--keep", type=Path, metavar="DIR", help="keep what the command writes, in this folder")
    add("--results", type=Path, metavar="DIR", help="store the verdict in this folder")
    add("words", nargs="+", metavar="COMMAND", help="as you would type it")


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="shardcheck compare")
    add_arguments(parser)
    return parser.parse_args(words)


def run(arguments: argparse.Namespace) -> int:
    from harness.scripts.api import backend_of, run_comparison
    from harness.scripts.result import record_of_comparison

    comparison = Comparison(
        command=shell_line(arguments.words),
        baseline=arguments.baseline,
        steps=arguments.steps,
        backend=arguments.backend,
        timeout=arguments.timeout,
        keep=arguments.keep,
        nodes=arguments.nodes,
        layout=arguments.layout,
    )
    backend = backend_of(comparison)
    outline = record_of_comparison(comparison, Standing.UNFINISHED, backend)
    store = None
    if arguments.results:
        store = Store(arguments.results, Run(id=new_run_id(), checked=(os.getcwd(),)))
        store.put(outline)
    try:
        result = run_comparison(comparison)
    except CannotJudge as error:
        if store:
            store.put(record_of_comparison(comparison, Standing.CANNOT_JUDGE, backend, str(error)))
        raise
    if not (result.is_a_copy and tasks_of_srun(os.environ) > 1):
        print(result, flush=True)
    elif result.status:
        # The first task prints for all, and Slurm may end it as soon as another one fails.
        time.sleep(SECONDS_FOR_THE_FIRST_TASK)
    if store and result.is_a_copy:
        store.remove(outline)
    elif store:
        store.put(result.record())
        if result.backend != backend:  # the script kept off the GPUs
            store.remove(outline)
    return result.status
