"""Many tests with faults mixed in at random: `python -m benchmarks.soak [TESTS]`.

It runs pytest on itself, and exits 1 unless every outcome is right and nothing has grown.
"""

import random
import re
import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import psutil
import pytest
import torch
import torch.distributed as dist

from benchmarks.rank_faults import ENDINGS, does_nothing, hangs
from harness import DistEnv

FAULTY_SHARE = 0.1
# pytest itself keeps a report of every test, and the output of those that failed.
MEGABYTES_FOR_REPORTS = 32


def test_rank_one(dist_env: DistEnv, action: Callable[[], None]) -> None:
    total = torch.ones(1, device=dist_env.device)
    dist.all_reduce(total)
    assert total.item() == dist_env.world_size
    if dist_env.rank == 1:
        action()


class Footprint(NamedTuple):
    processes: int
    descriptors: int
    megabytes: int

    @classmethod
    def of_all_processes(cls) -> "Footprint":
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        descriptors = sum(process.num_fds() for process in processes)
        return cls(len(processes), descriptors, sum(p.memory_info().rss for p in processes) >> 20)


class Soak:
    def __init__(self, count: int) -> None:
        draw, faults = random.Random(0), [fault for fault in ENDINGS if fault is not does_nothing]
        # Each fault once comes first, so that what is imported for it does not count as growth.
        self._actions = [*faults, does_nothing]
        self._warmed_up = len(self._actions)
        while len(self._actions) < count - 1:
            faulty = draw.random() < FAULTY_SHARE
            self._actions.append(draw.choice(faults) if faulty else does_nothing)
        self._actions.append(does_nothing)
        self.faulty = sum(action is not does_nothing for action in self._actions)
        self.right: list[bool] = []
        self.slowest_fault = 0.0
        self.footprints: list[Footprint] = []

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        def marked(action: Callable[[], None]) -> Any:
            mark = pytest.mark.dist(world_size=2, timeout=1 if action is hangs else 60)
            return pytest.param(action, marks=mark)

        metafunc.parametrize("action", [marked(action) for action in self._actions])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any) -> Generator[None, Any, Any]:
        report = yield
        report.sections, item._report_sections = [], []  # a flood's 8 MiB is not the launcher's
        if report.when == "call":
            outcome, pattern = ENDINGS[item.callspec.params["action"]]
            seen = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            self.right.append(seen == outcome and bool(re.search(pattern, str(report.longrepr))))
            if not self.right[-1]:
                print(f"{item.name} {seen}:\n{report.longrepr}", file=sys.__stderr__)
            if len(self.right) > self._warmed_up:
                self.slowest_fault = max(self.slowest_fault, report.duration)
            if len(self.right) in (self._warmed_up, len(self._actions)):
                self.footprints.append(Footprint.of_all_processes())
        return report


def main(count: int) -> int:
    soak = Soak(count)
    pytest.main([__file__, "-p", "no:cacheprovider", "-qq", "--tb=line", "--no-summary"], [soak])
    first, last = soak.footprints
    print(f"{sum(soak.right)} of {count} outcomes are right; {soak.faulty} tests had a fault")
    print(f"the slowest test took {soak.slowest_fault:.1f} s\nat first: {first}\nat last:  {last}")
    grew = last.processes > first.processes or last.descriptors > first.descriptors
    grew |= last.megabytes > first.megabytes + MEGABYTES_FOR_REPORTS
    return int(grew or sum(soak.right) != count)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2000))
