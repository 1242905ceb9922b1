"""What a case costs on emulated GPUs, as a multiple of its time on CPU ranks."""

import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

from components_to_test.registry import non_distributed_component_funcs
from harness.case import Case
from harness.engines.catalog import BUILT_IN, engine_class
from harness.ledger.bugs import concerning
from harness.ledger.files import built_in_files, read_ledgers
from harness.matrix.tiers import cases_of
from harness.ranks import settings
from harness.run.runner import run_case
from harness.workload.probing import traits_of

BACKENDS = ("gloo", "emulated")
CASES_OF_AN_ENGINE = 3
TIMINGS = 2


def sample() -> Iterator[Case]:
    """Smoke cases on two ranks that run to their end on both backends."""
    crashes = [bug for bug in read_ledgers(built_in_files()) if bug.crash]
    models = {name: traits_of(name) for name in non_distributed_component_funcs.names()}
    draw = random.Random(0)
    for engine in map(engine_class, BUILT_IN):
        cases = [
            case
            for case in cases_of(engine, models, "smoke")
            if case.world_size == 2
            and not engine.needs_gpu(case)
            and not any(concerning(crashes, case, backend) for backend in BACKENDS)
        ]
        yield from draw.sample(cases, min(CASES_OF_AN_ENGINE, len(cases)))


def seconds_on(backend: str, case: Case) -> float:
    """The least of several, so that starting the ranks does not count."""
    settings.backend = backend
    times = []
    for _ in range(TIMINGS):
        start = time.perf_counter()
        run_case(case)
        times.append(time.perf_counter() - start)
    return min(times)


def print_ratios(times: Mapping[str, Sequence[float]]) -> None:
    """`times` has each case's seconds without what is being measured, and then with it."""
    ratios = {name: after / before for name, (before, after) in times.items()}
    before, after = map(sum, zip(*times.values(), strict=True))
    worst = max(ratios, key=ratios.__getitem__)
    print(f"{len(times)} cases: {after / before:.2f} times as long together")
    print(f"median: {statistics.median(ratios.values()):.2f}")
    print(f"most: {ratios[worst]:.2f}, in {worst}")


def main() -> None:
    cases = list(sample())
    print_ratios({case.id: [seconds_on(backend, case) for backend in BACKENDS] for case in cases})


if __name__ == "__main__":
    main()
