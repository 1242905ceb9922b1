"""Lazy initialisation, torch.compile, dropout and mixed dtypes, and faults planted in each."""

from pathlib import Path

import pytest
import torch

from benchmarks import planted_in_real_training as planted
from harness import check
from harness.case import Case, UsageError
from harness.judge.drawn import drawn_figures
from harness.judge.verdict import CannotJudge
from harness.run.api import make_case
from harness.run.runner import run_case

MODELS = Path(__file__).with_name("odd_models.py")


def notes(name, engine="ddp", **settings):
    return "\n".join(check(f"{MODELS}:{name}", engine, **settings).verdict.notes)


@pytest.mark.parametrize("name", ["logits_then_loss", "lazy_layers"])
def test_an_unusual_model_gets_a_verdict(name):
    assert check(f"{MODELS}:{name}", "fsdp2").verdict.comparisons


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("on_meta", "--init lazy"),
        ("sharded", "shardcheck compare"),
        ("in_ddp", "shardcheck compare"),
        ("split_by_hand", "shardcheck compare"),
    ],
)
def test_or_one_line_that_says_what_to_do(name, advice):
    with pytest.raises(CannotJudge, match=advice) as raised:
        notes(name)
    assert "\n" not in str(raised.value)


def test_a_model_that_compiles_itself():
    assert "torch.compile was put around the model" in notes("compiled")
    assert make_case(f"{MODELS}:with_compiled_blocks", "ddp", {}).compile == "blocks"
    assert "torch.compile was taken off" in notes("with_compiled_blocks", compile="off")


def test_what_fsdp_cannot_flatten_is_one_line():
    with pytest.raises(CannotJudge, match=r"^FSDP cannot flatten[^\n]*$"):
        notes("biases_alone", "fsdp", options={"use_orig_params": False, "wrap": "layers"})


def test_adapters_under_fsdp_after_following_its_advice():
    settings = {"options": {"use_orig_params": False}, "precision": "bf16"}
    with pytest.raises(UsageError, match="wrap=layers"):
        check("lora_bf16", "fsdp", **settings)
    settings["options"]["wrap"] = "layers"
    assert check("lora_bf16", "fsdp", **settings).verdict.comparisons


def test_a_base_that_needs_autocast_is_cast():
    assert "cast to fp32" in notes("needs_autocast")


def test_recomputed_masks():
    assert "drawn and judged" in notes("drops_out", recompute=True, dropout=True)
    with pytest.raises(AssertionError, match="recomputed dropout"):
        notes("recomputes_other_masks", recompute=True, dropout=True)


def test_dropout_needs_some():
    with pytest.raises(CannotJudge, match="leave out --dropout"):
        check("simple_net", "ddp", dropout=True)


@pytest.mark.parametrize("fault", planted.FAULTS, ids=lambda fault: fault.engine.__name__)
def test_a_planted_fault_is_named(fault):
    case = Case(model=fault.model, engine=fault.engine.name, **fault.settings)
    verdict = run_case(case, fault.engine).verdict
    assert fault.quantity in {finding.quantity for finding in verdict.findings}


@pytest.mark.parametrize("elements", [16, 100, 5000])
def test_honest_draws_raise_no_alarm(elements):
    draw = torch.Generator().manual_seed(elements)
    for _ in range(300):
        plain = torch.rand(2 * elements, generator=draw) + 3
        ours = torch.normal(plain.mean(), plain.std(), (elements,), generator=draw)
        assert not any(figure.error for figure in drawn_figures("w", ours, plain, {}))
