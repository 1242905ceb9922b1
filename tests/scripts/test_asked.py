import json
import shlex
import sys
from types import SimpleNamespace

import pytest

from harness.checkers.asked_engines import never_ran
from harness.scripts.watching import asked
from harness.scripts.watching.asked import Ask, asked_engines, combined

FILES = {
    "ds.json": json.dumps({"zero_optimization": {"stage": 3}}),
    "auto.json": json.dumps({"zero_optimization": {"stage": "auto"}}),
    "arguments.json": json.dumps({"fsdp": "full_shard auto_wrap"}),
    "fsdp.yaml": "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}",
    "zero.yaml": "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 2}",
    "multi.yaml": "distributed_type: MULTI_GPU\nfsdp_config: {fsdp_version: 2}",
    "lightning.yaml": "trainer: {strategy: fsdp}",
    "enabled.yaml": "fsdp: {enabled: true}",
    "disabled.yaml": "fsdp: {enabled: false, sharding: full}\ndeepspeed: null",
    "unused.yaml": "fsdp: {sharding: full}\ncheckpoint: {backend: fsdp}",
    "not_chosen.yaml": "strategy: ddp\ndeepspeed: ds.json",
    "turned_off.yaml": "use_deepspeed: false\ndeepspeed: ds.json",
    "broken.yaml": "fsdp: true\n  : [",
    "list.json": '["fsdp"]',
    "titan.toml": "[parallelism]\ntensor_parallel_degree = 2",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


def by_arguments(line):
    return combined(asked.asked_by_arguments(shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "engine"),
    [
        ("--fsdp 'full_shard auto_wrap'", "FSDP"),
        ("--use_fsdp --lr -1", "FSDP"),
        ("--use-fsdp=1", "FSDP"),
        ("--fsdp --fsdp_version 2", "FSDP2"),
        ("--strategy fsdp2", "FSDP2"),
        ("+trainer.strategy=deepspeed_stage_2_offload", "DeepSpeed ZeRO-2"),
        ("--deepspeed ds.json", "DeepSpeed ZeRO-3"),
        ("--deepspeed --deepspeed_config ds.json", "DeepSpeed ZeRO-3"),
        ("--deepspeed ds.json --zero_stage 1", "DeepSpeed ZeRO-1"),
        ("--deepspeed auto.json", "DeepSpeed"),
        ("--tp_size 2", "tensor parallelism"),
        ("arguments.json", "FSDP"),
        ("fit --config lightning.yaml", "FSDP"),
        ("--config=enabled.yaml", "FSDP"),
        ("--job.config_file titan.toml", "tensor parallelism"),
    ],
)
def test_arguments_that_ask(line, engine):
    assert list(by_arguments(line)) == [engine]


@pytest.mark.parametrize(
    "line",
    [
        "--fsdp false",
        "--fsdp=False",
        "--fsdp ''",
        "--fsdp 1",
        "--no-fsdp",
        "--fsdp --no_fsdp",
        "--output_dir fsdp",
        "fsdp",
        "--fsdp_config fsdp.yaml",
        "--deepspeed_config ds.json",
        "--deepspeed None",
        "--zero_stage 3",
        "--tp_size 1",
        "--save_strategy fsdp",
        "--strategy fsdp --strategy auto",
        "--config lightning.yaml --trainer.strategy auto",
        "--teacher_config enabled.yaml",
        "--config missing.yaml",
        "--config " + "x" * 5000,
        "disabled.yaml",
        "unused.yaml",
        "not_chosen.yaml",
        "turned_off.yaml",
        "multi.yaml",
        "broken.yaml",
        "list.json",
    ],
    ids=lambda line: line[:50],
)
def test_arguments_that_do_not_ask(line):
    assert by_arguments(line) == {}


@pytest.mark.parametrize(
    ("line", "engines"),
    [
        ("python /bin/accelerate launch --cpu --config_file fsdp.yaml t.py", ["FSDP2"]),
        ("python -m accelerate.commands.launch --config_file=zero.yaml t.py", ["DeepSpeed ZeRO-2"]),
        ("accelerate launch --use_fsdp t.py --fsdp_version 2", ["FSDP"]),
        ("accelerate launch --use_fsdp --config_file zero.yaml t.py", ["FSDP"]),
        ("accelerate launch --multi_gpu --config_file fsdp.yaml t.py", []),
        ("accelerate launch --config_file multi.yaml t.py", []),
        ("accelerate launch --cpu t.py --config_file fsdp.yaml", []),
        ("python /bin/shardcheck compare -- accelerate launch --use_fsdp t.py", []),
        ("", []),
    ],
)
def test_the_launcher(line, engines, tmp_path):
    assert list(combined(asked.asked_by_launcher(shlex.split(line), tmp_path))) == engines


def test_the_launchers_default_config_counts_unless_it_is_told_cpu(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(FILES["fsdp.yaml"])
    assert asked.asked_by_launcher(["accelerate", "launch", "t.py"], tmp_path) == [
        Ask("FSDP2", "`distributed_type: FSDP` in default_config.yaml")
    ]
    assert not asked.asked_by_launcher(["accelerate", "launch", "--cpu", "t.py"], tmp_path)


@pytest.mark.parametrize(
    ("line", "engines"),
    [
        ("ACCELERATE_USE_FSDP=true FSDP_VERSION=2", ["FSDP2"]),
        ("ACCELERATE_USE_FSDP=true FSDP_VERSION=1", ["FSDP"]),
        ("ACCELERATE_USE_FSDP=false FSDP_VERSION=2", []),
        ("ACCELERATE_USE_DEEPSPEED=true ACCELERATE_DEEPSPEED_ZERO_STAGE=0", ["DeepSpeed ZeRO-0"]),
        ("ACCELERATE_USE_TP=true TP_SIZE=2", ["tensor parallelism"]),
        ("ACCELERATE_USE_PARALLELISM_CONFIG=true PARALLELISM_CONFIG_TP_SIZE=1", []),
        ("ACCELERATE_USE_MEGATRON_LM=true", ["Megatron"]),
    ],
)
def test_accelerates_variables(line, engines):
    variables = dict(word.split("=") for word in line.split())
    assert list(combined(asked.asked_by_variables(variables))) == engines


def test_the_scripts_name_asks_for_nothing(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fsdp.py", "--deepspeed", "ds.json"])
    assert asked_engines() == {"DeepSpeed ZeRO-3": "`--deepspeed ds.json`"}


def test_a_plugin_in_the_script_overrules_the_launchers_stage(monkeypatch):
    plugin = SimpleNamespace(deepspeed_config={"zero_optimization": {"stage": 1}})
    state = SimpleNamespace(_shared_state={"deepspeed_plugins": plugin})
    monkeypatch.setitem(sys.modules, "accelerate.state", SimpleNamespace(AcceleratorState=state))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    assert list(asked_engines()) == ["DeepSpeed ZeRO-1"]


def test_the_lightning_strategy_that_steps_the_optimizer(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    module = {"__name__": "lightning.pytorch.strategies.strategy"}
    exec("class FSDPStrategy:\n def optimizer_step(self, step): return step()", module)
    strategy = module["FSDPStrategy"]()
    monkeypatch.setitem(sys.modules, "lightning.pytorch.strategies", SimpleNamespace())
    assert strategy.optimizer_step(asked_engines) == {}  # it merely has the name
    sys.modules["lightning.pytorch.strategies"].FSDPStrategy = type(strategy)
    assert asked_engines() == {}
    assert strategy.optimizer_step(asked_engines) == {"FSDP": "Lightning's `FSDPStrategy`"}


@pytest.mark.parametrize(
    ("engine", "ran", "is_missing"),
    [
        ("FSDP", ["DDP"], True),
        ("FSDP", [""], True),
        ("FSDP", ["FSDP2"], False),
        ("FSDP2", ["FSDP"], True),
        ("FSDP2", ["DDP", "FSDP2 with tensor parallelism"], False),
        ("tensor parallelism", ["FSDP2 with tensor parallelism"], False),
        ("tensor parallelism", ["FSDP2"], True),
        ("DeepSpeed", ["DeepSpeed ZeRO-0"], False),
        ("DeepSpeed ZeRO-3", ["DeepSpeed ZeRO-2"], True),
    ],
)
def test_never_ran(engine, ran, is_missing):
    assert never_ran({engine: "a flag"}, ran) == ({engine: "a flag"} if is_missing else {})
