"""What looking for races costs on emulated GPUs: in a case's time, and in a long run's memory."""

import argparse
import os
import time

import psutil
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from benchmarks.emulation import print_ratios, sample
from harness.case import Case
from harness.emulated import races
from harness.ranks import DistEnv, run_on_ranks, settings
from harness.run.runner import run_case

TIMINGS = 3
STEPS = (200, 2000)


def seconds_of(case: Case) -> tuple[float, float]:
    """Without detection and with it: in turn, on the same ranks, and the least of several."""
    times: dict[str, list[float]] = {"0": [], "1": []}
    for _ in range(TIMINGS):
        for switch, own in times.items():
            os.environ[races.SWITCH] = switch
            start = time.perf_counter()
            run_case(case)
            own.append(time.perf_counter() - start)
    return min(times["0"]), min(times["1"])


def train(env: DistEnv, steps: tuple[int, ...], width: int) -> list[tuple[float, int]]:
    """FSDP2 with offloading and nothing else. The time and the memory after each of `steps`."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).to(env.device)
    for part in (*model, model):
        fully_shard(part, offload_policy=CPUOffloadPolicy())
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.ones(4, width).to(env.device)
    start, readings = time.perf_counter(), []
    for step in range(1, steps[-1] + 1):
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in steps:
            readings.append((time.perf_counter() - start, psutil.Process().memory_info().rss))
    return readings


def time_the_cases() -> None:
    print_ratios({case.id: seconds_of(case) for case in sample()})


def time_the_training() -> None:
    for width, steps in ((32, 100), (2048, 5)):
        times: dict[str, list[float]] = {"0": [], "1": []}
        for switch in [*times] * TIMINGS:
            os.environ[races.SWITCH] = switch
            times[switch].append(run_on_ranks(train, (steps,), width, world_size=2)[0][0][0])
        print(
            f"training alone, {width} wide: {min(times['1']) / min(times['0']):.2f} times as long"
        )


def weigh_a_long_run() -> None:
    os.environ[races.SWITCH] = "1"
    (_, early), (_, late) = run_on_ranks(train, STEPS, 32, world_size=2, fresh=True)[0]
    print(f"memory after {STEPS[1]} steps: {late / early:.3f} times that after {STEPS[0]}")


def main() -> None:
    parts = {"cases": time_the_cases, "training": time_the_training, "memory": weigh_a_long_run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    settings.backend = "emulated"
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
