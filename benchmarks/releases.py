"""DeepSpeed's silent bugs on its real releases, each in a case of the full tier.

Run as a module, it judges the pinned cases with the ids given, on the release that it imports.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from harness.bisect.release_cache import installed
from harness.case import Case
from harness.engines.deepspeed.declarations import pinned
from harness.run.runner import run_case

RELEASES_AT_A_TIME = 2
TIMEOUT = 900


class KnownBug(NamedTuple):
    title: str
    case: Case
    wrong: tuple[str, ...]
    right: tuple[str, ...]


BUGS = [
    KnownBug(
        "ZeRO-2, accumulation 4", pinned.ACCUMULATED, ("0.17.6", "0.18.2"), ("0.17.5", "0.18.3")
    ),
    KnownBug("stage 0, bf16", pinned.UNWRAPPED_BF16, ("0.18.5",), ("0.18.6",)),
    KnownBug("hpZ, resumed", pinned.HPZ_RESUMED, ("0.18.2",), ("0.18.3",)),
    KnownBug("ZeRO-2, bf16, an inf", pinned.BF16_OVERFLOW, ("0.19.2",), ("0.19.3",)),
    KnownBug("a pipeline, accumulation 4", pinned.PIPELINED, ("0.19.2",), ("0.19.3",)),
    KnownBug("stage 0, fp16", pinned.UNWRAPPED_FP16, ("0.20.3",), ()),
    KnownBug("offload, accumulation 4", pinned.OFFLOADED, ("0.18.3",), ("0.19.2",)),
    KnownBug("offload, a manual boundary", pinned.OFFLOADED_BY_HAND, ("0.18.3",), ("0.19.2",)),
    KnownBug("bf16, accumulated in fp32", pinned.ACCUMULATED_IN_FP32, ("0.18.6",), ("0.19.2",)),
    KnownBug("a loss past the engine's output", pinned.BYPASSED, ("0.19.3",), ("0.20.3",)),
    KnownBug("ZeRO-2, two backward passes", pinned.TWO_BACKWARDS, ("0.19.3",), ("0.20.3",)),
    KnownBug("ZeRO-3, forward passes first", pinned.FORWARDS_FIRST, ("0.19.3",), ("0.20.3",)),
    KnownBug("ZeRO-3, reentrant segments", pinned.REENTRANT, ("0.19.3",), ("0.20.3",)),
    KnownBug("ZeRO-3, a layer used in turn", pinned.IN_TURN, ("0.19.3",), ("0.20.3",)),
    KnownBug("offload, a layer used in turn", pinned.OFFLOADED_IN_TURN, ("0.19.3",), ("0.20.3",)),
    KnownBug("ZeRO-3, the weights alone", pinned.WEIGHTS_ALONE, ("0.19.3",), ("0.20.3",)),
]


def _outcomes_on(release: str) -> dict[str, Any]:
    ids = [bug.case.id for bug in BUGS if release in bug.wrong + bug.right]
    done = subprocess.run(
        [sys.executable, "-m", __name__, *ids],
        env=os.environ | {"PYTHONPATH": str(installed("deepspeed", release))},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=TIMEOUT,
    )
    outcomes = json.loads(done.stdout.splitlines()[-1])
    if {outcome["release"] for outcome in outcomes.values()} - {release, None}:
        raise RuntimeError(f"the ranks did not import DeepSpeed {release}: {outcomes}")
    return outcomes


def measure() -> Iterator[tuple[str, str, str]]:
    releases = sorted({release for bug in BUGS for release in bug.wrong + bug.right})
    with ThreadPoolExecutor(RELEASES_AT_A_TIME) as pool:
        results = pool.map(_outcomes_on, releases)
        on = dict(zip(releases, results, strict=True))
    for bug in BUGS:
        calibrated, loose = (
            "; ".join(f"{r} {on[r][bug.case.id][judge]}" for r in bug.wrong + bug.right)
            for judge in ("calibrated", "loose")
        )
        yield f"DeepSpeed: {bug.title}", calibrated, loose if bug.case.check == "numerics" else ""


def _judge(case: Case) -> dict[str, str | None]:
    try:
        result = run_case(case, alone=True, loose_beside=True)
    except Exception as error:
        print(f"crashed: {case.command}\n{error}", file=sys.stderr)
        return {"release": None, "calibrated": "crashes", "loose": "crashes"}
    return {
        "release": result.versions["deepspeed"],
        "calibrated": result.verdict.outcome.value,
        "loose": "passes" if result.verdict.loose_close else "fails",
    }


if __name__ == "__main__":
    print(json.dumps({case.id: _judge(case) for case in pinned.PINNED if case.id in sys.argv[1:]}))
