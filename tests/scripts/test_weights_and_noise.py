"""Faults that giving the baseline the command's weights could hide, and their correct twins."""

import pytest
import torch
from torch import nn

import harness
from harness.engines.reader import ModelReader
from harness.judge.verdict import Outcome
from harness.scripts.watching import environment


@pytest.fixture
def pretrained():
    """Drawn as the model's own weights are, so that only their values tell them apart."""
    torch.manual_seed(7)
    layers = {
        "body.0": nn.Linear(32, 32),
        "body.2": nn.Linear(32, 32),
        "words": nn.Embedding(16, 32),
    }
    state = {
        f"{path}.{n}": w for path, layer in layers.items() for n, w in layer.state_dict().items()
    }
    torch.save(state, "pretrained.pt")


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("both", "flags", "baseline", "quantity", "tensors", "cause"),
    [
        (
            "pretrained=pretrained.pt",
            "lose=body.2",
            "",
            "initial weights",
            "body.2",
            "loads or sets",
        ),
        ("", "", "narrow", "initial weights", "body.0.weight", "where the baseline's have"),
        (
            "",
            "ranks=2 fsdp2 one-draw",
            "",
            "initial weights",
            "body.0.weight",
            "same numbers as rank 0",
        ),
        ("project", "no-projection", "", "weights", "body.0.weight", "the command does not"),
        ("project bf16-weights rate=0.005", "no-projection", "", "weights", "body.0", "does not"),
        ("project", "ranks=2 fsdp2 by-shard", "", "weights", "body.0.weight", "its own norm"),
        ("bf16", "ranks=2 body=0.95", "", "gradient", "body", "0.95"),
        ("packed bf16", "scale=1.25", "", "gradient", "", "1.25 times"),
    ],
)
def test_a_fault(switches, both, flags, baseline, quantity, tensors, cause):
    result = switches(both, flags, baseline=baseline)
    assert result.verdict.findings, str(result)
    finding = result.verdict.findings[0]
    assert finding.quantity == quantity
    assert all(name.startswith(tensors) for name in finding.tensors)
    assert cause in finding.cause


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("both", "flags"),
    [
        ("pretrained=pretrained.pt project max-norm lookahead", "seed=1 own-wrapper"),
        ("clip words=2048 width=256 there-and-back", "ranks=2 fsdp2"),
    ],
)
def test_no_fault(switches, both, flags):
    result = switches(both, flags)
    assert result.verdict.outcome is Outcome.AGREES, str(result)


def test_noise_on_an_unseeded_gpu_is_the_same_in_the_baseline(switches):
    result = switches("device=cuda device-noise", "scale=1.25", backend="emulated", steps=2)
    assert "1.25 times the baseline's" in str(result)


@pytest.mark.parametrize("warm_up", [0, 1])
def test_noise_that_no_seed_fixes_is_not_taken_for_rounding(switches, warm_up):
    verdict = switches(f"fresh-noise={warm_up}", "scale=1.25", steps=2).verdict
    assert verdict.outcome is Outcome.CANNOT_JUDGE
    assert "does not compute the same gradient twice" in verdict.doubts[0]


@pytest.mark.parametrize(
    ("both", "flags", "is_named"), [("", "", True), ("own-noise", "count-all-tokens", False)]
)
def test_token_weighting_is_named_only_where_it_explains_the_error(switches, both, flags, is_named):
    finding = switches(f"uneven {both}", f"ranks=2 {flags}", steps=8).verdict.findings[0]
    assert ("not weighted by their tokens" in finding.cause) == is_named


def test_repeated_batches_are_not_laid_to_a_set_epoch_that_the_script_lacks(script):
    script("""
        import sys, torch
        torch.manual_seed(0)
        model, data = torch.nn.Linear(3, 2), torch.randn(4, 2, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(data[step % int(sys.argv[1])]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    with pytest.raises(harness.Divergence, match="samples of step 1 again") as raised:
        harness.compare("python train.py 2", "python train.py 4")
    assert "set_epoch" not in str(raised.value)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_tf32_that_is_turned_off_the_current_way(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(environment, "sys", type("Sys", (), {"modules": {}}))
    assert environment.uses_tf32([nn.Conv1d(1, 1, 1)])
    assert not environment.uses_tf32([nn.Linear(1, 1)])
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert not environment.uses_tf32([nn.Conv1d(1, 1, 1)])


def test_a_quantized_optimizer_state_is_read_by_its_parts():
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["moment"] = TwoTensor(torch.ones(2, 2), torch.zeros(2, 2))
    state = ModelReader(model, optimizer).optimizer_state()["weight"]
    assert {key: part.values.sum().item() for key, part in state.items()} == {
        "moment/a": 4,
        "moment/b": 0,
    }
