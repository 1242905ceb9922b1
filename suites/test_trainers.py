"""Trainer, Accelerate and Lightning's Trainer under each strategy, beside one process."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from harness.case import Case
from harness.matrix.trainers import trainer_cases

SCRIPTS = {
    "trainer": "suites.scripts.hugging_face_trainer",
    "accelerate": "suites.scripts.accelerate_loop",
    "lightning-trainer": "suites.scripts.lightning_trainer",
}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = trainer_cases(metafunc.config.getoption("dist_tier"))
    metafunc.parametrize("case", cases, ids=lambda case: case.id)


@pytest.mark.dist
def test_trainer(
    case: Case, compare_case: Callable[[Case, str, str], None], tmp_path: Path
) -> None:
    options = {name.replace("_", "-"): value for name, value in case.options.items()}
    script = ["-m", SCRIPTS[case.engine], f"--precision={case.precision}", f"--out={tmp_path}"]
    script += ["--short-last-step"] * bool(options.get("short-last-step"))
    ranks = [sys.executable, "-m", "suites.scripts.torchrun", str(case.world_size), *script]
    ranks += [f"--strategy={options['strategy']}", f"--accumulate={case.accumulate}"]
    ranks += ["--tokens-by-rank"] * (not options.get("average-tokens", True))
    launches = [["--save"], ["--resume"]] if case.check == "checkpoint" else [[]]
    command = " && ".join(shlex.join([*ranks, *flags]) for flags in launches)
    compare_case(case, command, shlex.join([sys.executable, *script]))
