"""Which lines are tried for a derived baseline, and what becomes of a command without one."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

import harness
from harness.scripts.comparison import Comparison
from harness.scripts.deriving import parallelism
from harness.scripts.deriving.parallelism import Sizes
from harness.scripts.deriving.starts import Start
from harness.startup import helps

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
# Two replicas of two tensor-parallel ranks, each with four passes of two samples.
SIZES = Sizes(ranks=4, data_ranks=2, passes=4, micro_batch=2, batch=16)


def started(arguments, program="train.py", **variables):
    words = ["python", "-u", *program.split(), *shlex.split(arguments)]
    file = Path("start")
    configs = [config.read_text() for config in Path().glob("*.json")]
    file.write_text(ascii((sys.executable, words, os.getcwd(), os.environ | variables, configs)))
    return Start.read(file)


def alone(start):
    start = parallelism.on_data_ranks(start, SIZES, data_ranks=1)
    return parallelism.in_one_pass(parallelism.without_sharding(start)[0], SIZES, SIZES.batch)


def test_secrets_stay_out_of_the_line():
    secrets = {"MY_API_KEY": "it's-a-long-Secret-1", "PEM": "first\nsecond"}
    start = started("", **secrets)
    assert (start.line, start.secrets) == ("python train.py", secrets)


def test_what_a_launcher_added_is_left_out():
    start = started(
        "--local_rank=1 --name 'a b'",
        RANK="1",
        SLURM_PROCID="1",
        MINE="$x",
        ACCELERATE_MIXED_PRECISION="bf16",
        ACCELERATE_USE_FSDP="true",
    )
    assert start.line == "MINE='$x' ACCELERATE_MIXED_PRECISION=bf16 python train.py --name 'a b'"
    assert start.engine_variables == {"ACCELERATE_USE_FSDP": "true"}
    as_a_rank = start.as_the_only_rank(port=7).line
    for words in ("RANK=0", "WORLD_SIZE=1", "SLURM_NTASKS=1", "train.py --local_rank=0 --name"):
        assert words in as_a_rank


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ("--batch 2 --accumulate 4 --epochs 2", "--batch 16 --accumulate 1 --epochs 2"),
        ("--global-batch 16 --micro-batch-size=2", "--global-batch 16 --micro-batch-size=16"),
        ("--eval_batch_size 2 --batch-tokens 4096", "--eval_batch_size 2 --batch-tokens 4096"),
        ("--tp 2 --pp_size 2", "--tp 1 --pp_size 1"),
        ("--model-size 2 --context 4", "--model-size 2 --context 4"),
        ("--tensor-model-parallel-size 2 --sequence-parallel", "--tensor-model-parallel-size 1"),
        ("trainer.devices=4 data.batch_size=8", "trainer.devices=1 data.batch_size=16"),
        ("--fsdp 'full_shard auto_wrap' --bf16 --deepspeed ds.json", "--bf16"),
        ("--strategy fsdp2 --zero 2 --out fsdp2-run", "--strategy ddp --zero 0 --out fsdp2-run"),
    ],
)
def test_flags_for_one_process(arguments, wanted):
    assert shlex.join(alone(started(arguments)).arguments) == wanted


def test_a_flag_that_was_left_at_its_default_is_set(script):
    script("""
        parser.add_argument("-b", "--batch", type=int, default=2)
        parser.add_argument("--accum-steps", type=int, default=4)
        parser.add_argument("--layers", type=int, default=2)
    """)
    assert shlex.join(alone(started("")).arguments) == "--accum-steps 1 --batch 16"


def test_torchtitans_degrees_are_set_wherever_they_came_from():
    start = started("--parallelism.tensor_parallel_degree 2", program="-m torchtitan.train")
    arguments = alone(start).arguments
    assert "--parallelism.pipeline_parallel_degree=1" in arguments
    assert all(argument.endswith("=1") for argument in arguments)


def test_deepspeed_stays_if_its_config_has_the_optimizer():
    Path("ds.json").write_text('{"optimizer": {"type": "Lamb"}}')
    assert alone(started("--deepspeed ds.json")).arguments == ("--deepspeed", "ds.json")


def test_a_config_is_changed_in_a_copy(monkeypatch, tmp_path):
    config = {"parallel": {"tp_size": 2}, "micro_batch_size": 2, "layers": 2, "rate": 2.5}
    Path("job.json").write_text(json.dumps(config))
    monkeypatch.setenv(helps.CONFIG, alone(started("--config=job.json")).variables[helps.CONFIG])
    monkeypatch.setattr(sys, "argv", ["train.py", "--config=job.json"])
    helps.before_the_script(str(tmp_path / "scratch"))
    copy = json.loads(Path(sys.argv[1].removeprefix("--config=")).read_text())
    assert copy == config | {"parallel": {"tp_size": 1}, "micro_batch_size": 16}
    assert json.loads(Path("job.json").read_text()) == config


@pytest.mark.parametrize(
    ("first", "last", "wanted"),
    [
        ("--lr 1 --steps 3 --save X", "--lr 1 --resume X", "--lr 1 --save X"),
        ("--steps 3 --save_steps 3", "--steps 9 --save_steps 3", "--steps 9 --save_steps 3"),
        ("--init big.pt --stop-early", "--resume X", "--init big.pt"),
    ],
)
def test_a_resume_runs_through(first, last, wanted):
    through = parallelism.running_through([started(first), started(last)])[0]
    assert shlex.join(through.arguments) == wanted


def test_asking_for_no_baseline_is_another_comparison():
    derived, without = (Comparison(command="sh run.sh", baseline=b) for b in (None, "none"))
    assert (derived.id, without.id) == ("sh run.sh", "sh run.sh without a baseline")
    assert without.repeat == "shardcheck compare --baseline none -- sh run.sh"


def test_a_shell_scripts_training_is_given_the_whole_batch_in_one_pass():
    launch = f"python -m suites.scripts.torchrun 2 {EXAMPLE} --batch $BATCH --accumulate 4"
    Path("run.sh").write_text(f"export BATCH=2\nexec {launch}\n")
    with pytest.raises(harness.Divergence, match="not divided by the accumulation") as raised:
        harness.compare("sh run.sh", steps=2, backend="gloo")
    line = str(raised.value).partition("derived baseline: ")[2].splitlines()[0]
    assert line.endswith(f"python {EXAMPLE} --batch 16 --accumulate 1")
    assert "BATCH=16 " in line


@pytest.mark.usefixtures("switches")
def test_one_plain_process_has_no_baseline():
    with pytest.raises(harness.CannotJudge, match="nothing in it could be turned off") as raised:
        harness.compare("python train.py", steps=2, backend="gloo")
    assert "--baseline none" in str(raised.value)
