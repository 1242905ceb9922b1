import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.script_runs import correct_runs, recipes
from benchmarks.script_runs.recipe_draws import draw_recipe, flags
from harness.judge.verdict import Outcome


def test_every_drawn_launch_splits_the_baselines_batch_evenly(tmp_path):
    for seed in range(100):
        recipe = draw_recipe(random.Random(seed), tmp_path)
        baseline = recipes.parse(flags(recipe.baseline))
        assert baseline.engine == "single"
        for launch in map(recipes.parse, map(flags, recipe.launches)):
            assert (launch.batch, launch.steps) == (baseline.batch, baseline.steps)
            assert launch.batch % (launch.ranks * launch.accumulate) == 0


def test_a_sharded_run_resumed_on_other_ranks_ends_on_the_loss_of_one_process():
    def output_of(switches):
        both = "--seed=1 --tied --clip=0.1 --clip-by-hand --ema --lookahead --constraint=max-norm"
        command = [sys.executable, "-m", correct_runs.RECIPES, *both.split(), *switches.split()]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout

    output_of("--engine=fsdp2 --ranks=2 --out=out --stop-at=3")
    resumed = output_of("--engine=fsdp2 --ranks=3 --out=out --resume=out/step-2")
    assert float(resumed.split()[-1]) == pytest.approx(float(output_of("").split()[-1]), rel=1e-5)


def test_a_measurement_that_is_stopped_prints_its_counts_so_far(monkeypatch, capsys):
    verdicts = [
        SimpleNamespace(outcome=Outcome.AGREES, closest=0.25),
        SimpleNamespace(outcome=Outcome.DIVERGES),
        SimpleNamespace(outcome=Outcome.CANNOT_JUDGE),
        None,
    ]

    def four_and_then_ctrl_c(runs):
        yield from runs[:4]
        raise KeyboardInterrupt

    monkeypatch.setattr(correct_runs, "_verdict_of", lambda family, seed: verdicts[seed % 4])
    monkeypatch.setattr(correct_runs, "as_completed", four_and_then_ctrl_c)
    correct_runs.measure(correct_runs.draw_data_parallel, range(8))
    assert "4 runs: 1 agree, 1 diverge, 2 cannot be judged" in capsys.readouterr().out
