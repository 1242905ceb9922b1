"""--engine-config, with files as people keep them."""

import json

import pytest

from harness import check
from harness.case import UsageError
from harness.cli.check import case_of, parse
from harness.engines.deepspeed.drivers.config import build_config
from harness.engines.deepspeed.drivers.engine import DeepSpeed
from harness.engines.protocol import LossScaling
from harness.judge.verdict import CannotJudge
from harness.run.api import make_case
from harness.run.runner import run_case

pytest.importorskip("hjson", reason="deepspeed is not installed")

TRAINERS = """\
# From the cluster's recipe.
{
  "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
  "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
  "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
  "zero_optimization": {
    // "stage": 3,
    "stage": 2,
    "offload_optimizer": {"device": "nvme", "nvme_path": "/local_nvme", "pin_memory": true},
    "allgather_partitions": false,
    "allgather_bucket_size": 2e8,
    "reduce_bucket_size": "auto",  /* sized by the Trainer */
    "round_robin_gradients": true,
    "zero_quantized_weights": true,
  },
  "tensorboard": {"enabled": true, "output_path": "logs"},
  "gradient_accumulation_steps": 4,
  "gradient_clipping": "auto",
  "train_batch_size": "auto",
  "train_micro_batch_size_per_gpu": 16,
}
"""


@pytest.fixture
def case_with(tmp_path):
    def make(config, options=(), **flags):
        text = config if isinstance(config, str) else json.dumps(config, indent=2)
        (tmp_path / "ds.json").write_text(text)
        path = tmp_path / "ds.json"
        return make_case("simple_net", "deepspeed", dict(options), engine_config=path, **flags)

    return make


def given_to_the_engine(case):
    return build_config(case, DeepSpeed.options_of(case), LossScaling(512, 3), 1000)


def test_a_trainers_file_decides_the_case_and_its_other_options_reach_the_engine(case_with):
    case = case_with(TRAINERS, precision="fp16", clip=0.5)
    assert (case.options["stage"], case.precision) == (2, "fp16")
    assert (case.accumulate, case.clip) == (4, 0.5)
    config = given_to_the_engine(case)
    zero = config["zero_optimization"]
    assert (zero["allgather_partitions"], zero["round_robin_gradients"]) == (False, True)
    assert zero["offload_optimizer"] == {"device": "cpu", "pin_memory": True}
    assert "auto" not in json.dumps(config)
    assert not {"tensorboard", "optimizer", "scheduler", "bf16"} & config.keys()
    changes = "\n".join(case.engine_config.changes)
    named = ("AdamW", "WarmupLR", "nvme", "allgather_bucket_size", "tensorboard", "quantized")
    assert [word for word in (*named, "hysteresis", "micro_batch") if word not in changes] == []
    assert case_of(parse(case.command.split()[2:])) == case


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"steps_per_print": 5}, (0, "fp32", 1, 1.0)),
        ({"zero_optimization": True, "bfloat16": {"enabled": True}}, (1, "bf16", 1, 1.0)),
        ({"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4}, (0, "fp32", 3, 1.0)),
        ({"gradient_clipping": 0, "fp16": {"enabled": True}}, (0, "fp16", 1, None)),
        ({"gradient_clipping": 2, "zero_optimization": {"stage": 3.0}}, (3, "fp32", 1, 2.0)),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, (0, "bf16", 1, 1.0)),
    ],
)
def test_each_way_to_say_it(case_with, config, settings):
    case = case_with(config)
    assert (case.options["stage"], case.precision, case.accumulate, case.clip) == settings


@pytest.mark.parametrize(
    ("options", "flags", "line"),
    [
        ({"stage": 3}, {}, 9),
        ({"offload_optimizer": False}, {}, 10),
        ({"round_robin_gradients": False}, {}, 14),
        ({}, {"accumulate": 1}, 18),
        ({}, {"optimizer": "sgd"}, 5),
    ],
)
def test_a_flag_that_contradicts_the_file_is_an_error(case_with, options, flags, line):
    with pytest.raises(UsageError, match=rf"ds.json, line {line}: .* contradicts"):
        case_with(TRAINERS, options, **flags)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"fp16": {"enabled": True}}, {"precision": "fp32"}),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}),
        ({"gradient_clipping": 0}, {"clip": 1.0}),
        ({"bf16": {"enabled": True}}, {"options": {"torch_autocast": True}}),
    ],
)
def test_so_is_one_that_contradicts_its_precision_or_clipping(case_with, config, flags):
    with pytest.raises(UsageError, match="contradicts"):
        case_with(config, **flags)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n"fp16": {"enabled": true}\n"a" 1\n}', "line 3: Expecting ':'"),
        ('{\n"fp16": {"enabled": true,\n', "line 3: .* not closed"),
        ('{\n"fp16": {\n"enabled": True,\n}}', "line 3: fp16.enabled must be true or false"),
        ('{\n"zero_optimization": {\n"stage": 4}}', "line 3: .* 0, 1, 2 or 3"),
        ('{\n"zero_optimization": 2}', "line 2: .* a section"),
        ('{"a": 1,\n"a": 2}', "line 2: a is set twice"),
        ('{"fp16": {"enabled": true},\n"bf16": {"enabled": true}}', "line 2: .* so is"),
        ('{\n"gradient_accumulation_steps": 0}', "line 2: .* 1 or more"),
        ('{\n"gradient_clipping": "1.0"}', "line 2: .* a number"),
        ('{\n"fp16": {"enabled": True}\n}', "line 2: True is Python"),
        ('{"bf16": {},\n"zero_optimisation": {"stage": 3}}', "line 2: .* not where DeepSpeed"),
        ("deepspeed_config:\n  x: 1\n  zero_stage: 3", "line 3: zero_stage is not where"),
        ('{"hidden_size": 8}', "no DeepSpeed config"),
        ("{\n/* never closed", r"line \d"),
        ("", "line 1: it holds no settings"),
        ('{"bf16": {},\n"steps_per_print": 1e999}', "line 2: .* too large"),
        pytest.param('{"bf16": {},\n"a": ' + "9" * 5000 + "}", "line 2: .* too large", id="digits"),
        pytest.param('{"a":' * 5000 + "1" + "}" * 5000, "nested too deeply", id="depth"),
        ("[1]", "line 1: it holds no settings"),
    ],
)
def test_a_broken_file_gives_the_line_and_the_cause(case_with, text, problem):
    with pytest.raises(UsageError, match=problem):
        case_with(text)


def test_a_file_from_windows_reads_alike(case_with):
    assert case_with("\ufeff" + TRAINERS.replace("\n", "\r\n")) == case_with(TRAINERS)


def test_what_deepspeed_rejects_is_wrong_usage_with_its_line(tmp_path):
    (tmp_path / "ds.json").write_text(TRAINERS.replace("allgather_partitions", "allgather_parts"))
    with pytest.raises(UsageError, match="line 11: DeepSpeed rejects it: allgather_parts"):
        check("simple_net", "deepspeed", engine_config=tmp_path / "ds.json")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_trainers_file_runs_and_says_what_was_changed(tmp_path, capsys, precision):
    (tmp_path / "ds.json").write_text(TRAINERS)
    check("simple_net", "deepspeed", engine_config=tmp_path / "ds.json", precision=precision)
    assert (
        "changed: zero_optimization.offload_optimizer.device nvme: cpu" in capsys.readouterr().out
    )


def test_an_option_that_the_recipe_depends_on_is_followed(tmp_path):
    config = {
        "zero_optimization": {"stage": 2},
        "bf16": {"enabled": True, "check_grad_overflow": False},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    result = check("simple_net", "deepspeed", engine_config=tmp_path / "ds.json", check="overflow")
    assert "unprotected" in str(result)


@pytest.mark.parametrize(
    "section",
    [{"fp16": {"enable": True}}, {"zero_optimization": {"offload_optimizer": {"devcie": "cpu"}}}],
)
def test_a_section_that_is_not_used_is_validated_all_the_same(tmp_path, section):
    (tmp_path / "ds.json").write_text(json.dumps(section))
    with pytest.raises(UsageError, match=r"DeepSpeed rejects it: .*(enable|devcie)"):
        check("simple_net", "deepspeed", engine_config=tmp_path / "ds.json")


def test_a_key_that_deepspeed_ignores_is_named_with_the_nearest(tmp_path):
    (tmp_path / "ds.json").write_text(TRAINERS.replace('"gradient_clipping"', '"gradient_cliping"'))
    result = check("simple_net", "deepspeed", engine_config=tmp_path / "ds.json")
    assert [note for note in result.verdict.notes if "ignores" in note] == [
        "DeepSpeed ignores gradient_cliping (line 19); the nearest key is gradient_clipping"
    ]


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "Lamb"},
        {"type": "SGD", "params": {"nesterov": True}},
        {"type": "Muon", "params": {"per_head_muon": True}},
    ],
)
def test_another_algorithm_is_not_judged_unasked(case_with, optimizer):
    with pytest.raises(CannotJudge, match=f"trains with {optimizer['type']}"):
        case_with({"optimizer": optimizer})
    assert case_with({"optimizer": optimizer}, optimizer="adam").optimizer == "adam"


@pytest.mark.parametrize(
    ("optimizer", "flags", "expected"),
    [
        ({"type": "adamw"}, {}, ("AdamW", "adamw", False)),
        ({"type": "Adam", "params": {"adam_w_mode": False}}, {}, ("Adam", "adam", False)),
        ({"type": "Adam", "params": {"torch_adam": True}}, {}, ("Adam", "adamw", True)),
        ({"type": "Adam"}, {"options": {"optimizer_type": "client"}}, ("client", "adamw", False)),
        ({"type": "SGD"}, {}, ("SGD", "sgd", False)),
        ({"type": "Adagrad"}, {}, ("Adagrad", "adamw", False)),
        ({"type": "Muon"}, {}, ("Muon", "adamw", False)),
        ({"type": "Muon"}, {"optimizer": "sgd"}, ("client", "sgd", False)),
    ],
)
def test_deepspeed_builds_the_optimizer_that_the_file_names(case_with, optimizer, flags, expected):
    case = case_with({"optimizer": optimizer}, **flags)
    options = DeepSpeed.options_of(case)
    assert (options["optimizer_type"], case.optimizer, options["torch_adam"]) == expected
    repeated = case_of(parse(case.command.split()[2:]))
    assert (repeated.id, DeepSpeed.options_of(repeated)) == (case.id, options)


def test_without_a_compiler_it_builds_torchs_adam_and_says_so(case_with, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    case = case_with(TRAINERS)
    assert DeepSpeed.options_of(case)["torch_adam"]
    assert "no-such-compiler is missing" in "\n".join(case.engine_config.changes)


def test_a_scheduler_that_is_not_judged_is_named(case_with):
    case = case_with({"bf16": {}, "scheduler": {"type": "StepLR"}})
    assert (DeepSpeed.options_of(case)["scheduler_type"], case.schedule) == ("client", True)
    assert "scheduler StepLR: not judged" in "\n".join(case.engine_config.changes)


@pytest.mark.parametrize(("ratio", "wrong_steps"), [(0, []), (0.1, [1])])
def test_the_cosines_first_rate_is_wrong_only_in_a_file_that_asks_for_another(
    case_with, ratio, wrong_steps
):
    scheduler = {"type": "WarmupCosineLR", "params": {"warmup_min_ratio": ratio}}
    verdict = run_case(case_with({"bf16": {}, "scheduler": scheduler}, steps=9)).verdict
    assert [finding.step for finding in verdict.findings] == wrong_steps
    assert not verdict.doubts


class SchedulesTooEarly(DeepSpeed):
    def step(self, micro_batches):
        self.engine.lr_scheduler.step(self.engine.global_steps)
        self.engine.lr_scheduler.last_batch_iteration -= 1
        return super().step(micro_batches)


class LosesMuonsRate(DeepSpeed):
    def step(self, micro_batches):
        muon, adam = self.engine.optimizer.param_groups
        muon["lr"] = adam["lr"]
        return super().step(micro_batches)


class DropsAMicroBatch(DeepSpeed):
    def step(self, micro_batches):
        return super().step([micro_batches[0]] * len(micro_batches))


@pytest.mark.parametrize(
    ("fault", "options", "quantity"),
    [
        (SchedulesTooEarly, {"scheduler_type": "WarmupLR"}, "update"),
        (LosesMuonsRate, {"optimizer_type": "Muon", "torch_adam": True}, "update"),
        (DropsAMicroBatch, {"optimizer_type": "Muon", "torch_adam": True}, "gradient"),
    ],
)
def test_a_fault_shows_in_what_deepspeed_builds(fault, options, quantity):
    case = make_case("simple_net", "deepspeed", {"stage": 2, **options}, accumulate=2)
    wrong = {f.quantity: f.tensors for f in run_case(case, fault).verdict.findings}
    assert "1.0.weight" in wrong[quantity]
