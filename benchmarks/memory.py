"""Peak memory and time of `shardcheck check`, beside training alone and beside the estimate.

    python -m benchmarks.memory [--before CHECKOUT] [arguments of check]

Memory is the proportional set size, summed over all processes. Without arguments it checks
distilgpt2 at full size under FSDP2. `--before` also runs the check in another checkout.
"""

import argparse
import contextlib
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.case import Case
from harness.cli import check
from harness.engines.catalog import engine_class
from harness.judge.trace import Trace
from harness.ranks import DistEnv, run_on_ranks, shut_down
from harness.reference.context import RankContext
from harness.run.imports import for_the_matrix
from harness.run.memory import GIB, need_of, size_of
from harness.training.engine_run import training
from harness.workload.finding import function_of
from harness.workload.model import Model
from harness.workload.probing import traits_of
from harness.workload.traits import ModelTraits

SECONDS_BETWEEN_SAMPLES = 0.2
TIMEOUT = 3600
DISTILGPT2 = ["hf:distilbert/distilgpt2", "--full-size", "--engine", "fsdp2"]
_TRAIN_ALONE = "import sys; from benchmarks.memory import train_alone; train_alone(sys.argv[1])"


class Cost(NamedTuple):
    gib: float
    seconds: float


def cost_of(label: str, words: list[str], folder: Path | None = None) -> Cost:
    started, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *words], cwd=folder, stdin=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(SECONDS_BETWEEN_SAMPLES)
    cost = Cost(peak / GIB, time.monotonic() - started)
    print(
        f"{label}: exit {process.returncode}, {cost.gib:.2f} GiB, {cost.seconds:.0f} s", flush=True
    )
    return cost


def _train(env: DistEnv, case: Case, traits: ModelTraits) -> None:
    model = Model(function_of(*case.model_key))
    engine, trace = engine_class(case.engine), Trace(env.rank)
    context = RankContext(case, env, engine, model, traits, Path(), trace)
    with model.running(), training(context, growth_interval=1000) as run:
        for step in range(1, case.steps + 1):
            run.step(step)


def train_alone(file: str) -> None:
    """The engine's steps on the same ranks, with no probe and no judge."""
    case, traits = pickle.loads(Path(file).read_bytes())
    preload = for_the_matrix(engine_class(case.engine).preload_for(case))
    run_on_ranks(_train, case, traits, world_size=case.world_size, preload=preload, timeout=TIMEOUT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--before", type=Path, metavar="CHECKOUT")
    parser.add_argument("--check-only", action="store_true", help="leave out training alone")
    own, words = parser.parse_known_args()
    words = words or DISTILGPT2
    command = ["-m", "harness", "check", *words]
    checked = cost_of(" ".join(words), command)

    case = check.case_of(check.parse(words))
    traits = traits_of(*case.model_key)
    shut_down()
    estimate = need_of(case, size_of(traits), gpus=0).host / GIB
    print(f"the estimate: {estimate:.2f} GiB, {estimate / checked.gib:.2f} times the measured")
    others = {}
    if not own.check_only:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps((case, traits)))
            others["training alone"] = cost_of("training alone", ["-c", _TRAIN_ALONE, file.name])
    if own.before:
        others[str(own.before)] = cost_of(str(own.before), command, own.before)
    for label, other in others.items():
        memory, seconds = checked.gib / other.gib, checked.seconds / other.seconds
        print(f"beside {label}: {memory:.2f} times the memory, {seconds:.2f} times the time")


if __name__ == "__main__":
    main()
