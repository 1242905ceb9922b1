"""Where a wrong gradient begins. One process computes it, with a fault planted in one module."""

import functools
from types import SimpleNamespace

import pytest
import torch
from made_up_runs import MadeUpBaseline, forward, judged, rank, recording
from torch import nn
from torch.utils import checkpoint

from harness.checkers.gradient import Gradients
from harness.scripts.watching.models import Model
from harness.scripts.watching.module_runs import ModuleRuns


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        return self.out(nn.functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # Not in the order in which they run.
        self.down, self.up = nn.Linear(32, 16), nn.Linear(16, 32)
        self.attention, self.norm1, self.norm2 = Attention(), nn.LayerNorm(16), nn.LayerNorm(16)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.up(self.norm2(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.embed = nn.Linear(16, 24), nn.Embedding(24, 16)
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def half_of(tensor):
    """What one of two ranks has of a sum over features."""
    return tensor * (torch.arange(tensor.shape[-1]) % 2)


def wrong_output(module):
    module.register_forward_hook(lambda module, args, output: half_of(output))


def wrong_input_gradient(module, spoil=half_of):
    def hook(module, args):
        given = args[0].clone()
        given.register_hook(spoil)
        return given

    module.register_forward_pre_hook(hook)


def doubled_input_gradient(module):
    wrong_input_gradient(module, lambda gradient: 2 * gradient)


def doubled_output_gradient(module):
    def hook(module, args, output):
        output.register_hook(lambda gradient: 2 * gradient)
        return output.clone()

    module.register_forward_hook(hook)


def wrong_weight_gradient(module):
    module.weight.register_hook(half_of)


def step(fault=None, where="", micro_batches=1, clips=False, dtype=torch.float32, loss_scale=1):
    torch.manual_seed(0)
    model, tokens = Net().to(dtype), torch.randint(24, (4, 9))
    runs = ModuleRuns()
    if fault:
        fault(model.get_submodule(where))
    for module in model.modules():
        module.register_forward_hook(runs.call_ended)
    for batch in tokens.chunk(micro_batches):
        logits = model(batch[:, :-1]).flatten(0, 1).float()
        runs.pass_ended(SimpleNamespace(is_used=True, is_cleared=False))
        loss = nn.functional.cross_entropy(logits, batch[:, 1:].flatten())
        (loss_scale * loss / micro_batches).backward()
    if clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return rank(
        {name: parameter.detach() for name, parameter in model.named_parameters()},
        gradients={name: parameter.grad for name, parameter in model.named_parameters()},
        passes=[forward(0, 1)],
        process={"dtypes": frozenset({dtype})},
        began={"modules": runs.take([Model(model, prefix="")])},
    )


@functools.cache
def baseline(**settings):
    return MadeUpBaseline(step(**settings))


def located(fault, where, loss_scale=1, **settings):
    command = recording(step(fault, where, micro_batches=2, loss_scale=loss_scale, **settings))
    return judged(Gradients, command, baseline(**settings)).first_module


@pytest.mark.parametrize(
    "settings", [{}, {"clips": True}, {"dtype": torch.bfloat16}], ids=["fp32", "clipped", "bf16"]
)
@pytest.mark.parametrize(
    ("fault", "where", "named", "words"),
    [
        (wrong_output, "blocks.1.down", "blocks.1.down", "its output"),
        (wrong_output, "blocks.1.attention.k", "blocks.1.attention.k", "its output"),
        (wrong_output, "embed", "embed", "its output"),
        (wrong_input_gradient, "blocks.1.up", "blocks.1.up", "its backward pass"),
        (wrong_input_gradient, "head", "head", "its backward pass"),
        (wrong_input_gradient, "blocks.2.attention.v", "blocks.2.attention", "its backward pass"),
        (doubled_input_gradient, "blocks.2", "blocks.2.norm1", "its backward pass"),
        (doubled_output_gradient, "blocks.1.down", "blocks.1.down", "its backward pass"),
        (wrong_weight_gradient, "blocks.1.up", "blocks.1.up", "its weights' gradient"),
        (wrong_weight_gradient, "embed", "embed", "its weights' gradient"),
        (wrong_weight_gradient, "head", "head", "its weights' gradient"),
    ],
)
def test_a_planted_fault(fault, where, named, words, settings):
    name, what = located(fault, where, **settings)
    assert name == named
    assert what.startswith(words)


def test_a_factor_on_the_loss_is_in_no_module():
    assert located(None, "", loss_scale=2)[0] == ""


def test_a_fault_is_found_beneath_a_factor_on_the_loss():
    assert located(wrong_input_gradient, "blocks.1.up", loss_scale=2)[0] == "blocks.1.up"


def test_a_right_gradient_has_no_first_module():
    assert located(None, "") is None


def test_selective_checkpointing_does_not_see_the_sums_being_taken():
    runs, layer, seen = ModuleRuns(), nn.Linear(4, 4), []
    layer.register_forward_hook(runs.call_ended)

    def policy(context, operation, *args, **kwargs):
        seen.append(operation)
        return checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    checkpoint.checkpoint(layer, torch.ones(2, 4), use_reentrant=False, context_fn=contexts)
    runs.pass_ended(SimpleNamespace(is_used=True, is_cleared=False))
    assert runs.take([Model(layer, prefix="")])[0].output.elements == 8
    assert torch.ops.aten.addmm.default in seen
    assert torch.ops.aten.abs.default not in seen
