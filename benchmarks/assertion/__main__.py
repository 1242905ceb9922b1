"""Counts the planted faults that each assertion catches, or its false alarms in correct runs."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.assertion import functions, training  # noqa: F401 (they register the subjects)
from benchmarks.assertion.trial import SUBJECTS, Trial
from harness import CannotJudge, DistEnv, assert_agrees, loose_close
from harness.asserting.nesting import leaves_of
from harness.ranks import run_on_ranks, settings
from harness.workload.objective import DTYPES

PASSES, FAILS, REFUSES = "passes", "fails", "refuses"
JUDGES = ("assert_agrees", "loose_close", "assert_close")


def outcomes_on_a_rank(_: DistEnv, name: str, trial: Trial) -> list[tuple[str, str]]:
    torch.manual_seed(trial.seed)
    actual, reference = SUBJECTS[name].run(trial)
    ours = leaves_of(actual)
    theirs = leaves_of(reference(next(iter(ours.values())).dtype))
    return [
        _outcome(lambda: assert_agrees(actual, reference)),
        _outcome(lambda: [loose_close(ours[path], theirs[path], trial.dtype) for path in ours]),  # type: ignore[func-returns-value]
        _outcome(lambda: torch.testing.assert_close(ours, theirs)),
    ]


def _outcome(assertion: Callable[[], Any]) -> tuple[str, str]:
    try:
        assertion()
    except AssertionError as error:
        return FAILS, str(error)
    except CannotJudge as error:
        return REFUSES, str(error)
    return PASSES, ""


def outcomes(name: str, trial: Trial, world_size: int) -> list[tuple[str, str]]:
    """Each judge's, on the rank where it went worst."""
    by_rank = run_on_ranks(outcomes_on_a_rank, name, trial, world_size=world_size)
    order = (PASSES, REFUSES, FAILS)
    return [max(own, key=lambda o: order.index(o[0])) for own in zip(*by_rank, strict=True)]


def faults(world_size: int, seed: int) -> None:
    """A judge that also fails the correct code has caught nothing."""
    caught: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, (_, planted) in SUBJECTS.items():
        for precision, dtype in DTYPES.items():
            correct = outcomes(name, Trial(dtype, seed), world_size)
            for fault in planted:
                wrong = outcomes(name, Trial(dtype, seed, fault), world_size)
                caught[precision]["planted"] += 1
                for judge, (before, _), (after, _) in zip(JUDGES, correct, wrong, strict=True):
                    caught[precision][f"{judge} fails"] += after == FAILS
                    caught[precision][f"{judge} tells"] += after == FAILS and before != FAILS
                cause = wrong[0][1].partition("likely cause: ")[2]
                print(f"{name}, {fault}, {precision}: {' '.join(o for o, _ in wrong)}  {cause}")
    for precision, counts in caught.items():
        print(f"{precision}: " + ", ".join(f"{label} {n}" for label, n in counts.items()))


def correct_runs(runs: int, first: int) -> None:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    names, dtypes = list(SUBJECTS), list(DTYPES.values())
    for number in range(runs):
        seed, world_size = first + number, 2 + 7 * number // runs
        name, dtype = names[number % len(names)], dtypes[number // len(names) % len(dtypes)]
        results = outcomes(name, Trial(dtype, seed), world_size)
        for judge, (outcome, _) in zip(JUDGES, results, strict=True):
            counts[judge][outcome] += 1
        if results[0][0] != PASSES:
            print(f"{name}, seed {seed}, {world_size} ranks: {results[0][1]}", flush=True)
    for judge, own in counts.items():
        print(f"{judge}: " + ", ".join(f"{outcome} {n}" for outcome, n in own.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("faults", "correct"))
    parser.add_argument("--world-size", type=int, default=4, help="for the faults")
    parser.add_argument("--runs", type=int, default=1000, help="correct ones, on 2 to 8 ranks")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    arguments = parser.parse_args()
    settings.backend = "gloo"
    if arguments.what == "faults":
        faults(arguments.world_size, arguments.seed)
    else:
        correct_runs(arguments.runs, arguments.seed)


if __name__ == "__main__":
    main()
