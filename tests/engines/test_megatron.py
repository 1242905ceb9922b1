"""The map from Megatron's network to the plain one, and faults planted in Megatron itself."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from harness import check
from harness.case import UsageError
from harness.emulated import stand_ins
from harness.engines.catalog import missing_library
from harness.engines.megatron.drivers.engine import Megatron
from harness.engines.megatron.plain_names import NameMap, Share
from harness.judge.slices import left_out
from harness.judge.verdict import CannotJudge, Divergence
from harness.ranks import run_on_ranks
from harness.ranks import settings as rank_settings
from harness.run.imports import for_one_case
from harness.run.runner import CannotRunHere

needs_megatron = pytest.mark.skipif(bool(missing_library(Megatron)), reason="needs megatron-core")

ATTENTION = "transformer.h.0.attn.c_attn.weight"
ALONE = Share(0, 1)


def fused_attention(tp):
    """Of a GPT-2 with three features, and two heads of one."""
    config = SimpleNamespace(num_query_groups=2, num_attention_heads=2, kv_channels=1)
    layers = [SimpleNamespace(layer_number=1)]
    network = SimpleNamespace(config=config, decoder=SimpleNamespace(layers=layers))
    names = NameMap("gpt2", {ATTENTION: (3, 6)}, tp, ALONE, ALONE)
    (piece,) = names.pieces(network, "decoder.layers.0.self_attention.linear_qkv.weight")
    return piece


def test_gpt2s_attention_is_transposed_and_sorted_by_head():
    plain, own = torch.arange(18.0).view(3, 6), torch.empty(6, 3)
    piece = fused_attention(ALONE)
    piece.fill(own, plain)
    assert torch.equal(own, plain[:, [0, 2, 4, 1, 3, 5]].t())
    assert not piece.region.is_whole


def test_runs_that_end_inside_rows_make_up_the_plain_tensor():
    plain, again, regions = torch.arange(18.0).view(3, 6), torch.zeros(3, 6), []
    for rank, (start, stop) in itertools.product(range(2), [(0, 4), (4, 9)]):
        piece, own = fused_attention(Share(rank, 2)), torch.empty(3, 3)
        piece.fill(own, plain)
        region, values, _ = piece.cut(own.view(-1)[start:stop], start)
        region.put(again, values)
        regions.append(region)
    assert torch.equal(again, plain)
    assert [left_out(tuple(regions)), left_out(tuple(regions[1:]))] == [0, 4]


@needs_megatron
@pytest.mark.parametrize(
    ("model", "settings", "error", "words"),
    [
        ("gpt2", {"backend": "gloo"}, CannotRunHere, "--backend emulated"),
        ("gpt2", {"options": {"cp": 2}}, CannotRunHere, "cp needs Transformer Engine"),
        ("simple_net", {}, UsageError, "mapped only to"),
        ("llama_long", {}, UsageError, "rotary positions"),
        ("gpt2", {"options": {"tp": 2}, "world_size": 3}, UsageError, "multiple of tp"),
        ("llama", {"model_config": ["mlp_bias=true"]}, CannotJudge, "mlp_bias is True"),
    ],
)
def test_what_cannot_run_says_why(model, settings, error, words):
    with pytest.raises(error, match=words):
        check(model, "megatron", **{"backend": "emulated", **settings})


class LeavesNormsUnreduced(Megatron):
    def __init__(self, job):
        super().__init__(job)
        self.networks[0].decoder.final_layernorm.weight.sequence_parallel = False


class LeavesTiedGradientsApart(Megatron):
    def __init__(self, job):
        super().__init__(job)
        self.chunks[0].config.finalize_model_grads_func = lambda chunks, *_, **__: [
            chunk.finish_grad_sync() for chunk in chunks
        ]


class NeverGathers(Megatron):
    def __init__(self, job):
        super().__init__(job)
        self.chunks[0].start_param_sync = lambda: None


class OverlooksOverflow(Megatron):
    def __init__(self, job):
        super().__init__(job)
        (link,) = self.optimizer.chained_optimizers
        unscale = link._unscale_main_grads_and_check_for_nan
        link._unscale_main_grads_and_check_for_nan = lambda: unscale() and False


@needs_megatron
@pytest.mark.parametrize(
    ("faulty", "options", "settings", "words"),
    [
        (LeavesNormsUnreduced, {"tp": 2, "sequence_parallel": True}, {}, "transformer.ln_f.weight"),
        (LeavesTiedGradientsApart, {"pp": 2}, {}, "transformer.wte.weight"),
        (NeverGathers, {"distributed_optimizer": True}, {}, "working weights"),
        (OverlooksOverflow, {}, {"check": "overflow", "precision": "fp16"}, "was not skipped"),
    ],
)
def test_a_fault_in_megatron_is_found_by_the_plain_models_names(faulty, options, settings, words):
    with pytest.raises(Divergence, match=words):
        check("gpt2", faulty, options=options, backend="emulated", **settings)


def route_without_transformer_engine(dist_env):
    from megatron.core.transformer.moe import router

    before = stand_ins.in_use()
    tokens, weight = torch.randn(2, 4, 3, device="cuda")
    logits = router.router_gating_linear(tokens, weight, None, torch.float32)
    torch.testing.assert_close(logits, tokens @ weight.T)
    return [name for name in stand_ins.in_use() if name not in before]


@needs_megatron
def test_a_users_own_experts_are_routed_without_transformer_engine():
    with rank_settings.overridden(backend="emulated"):
        preload = for_one_case(Megatron.preload)
        (named,) = run_on_ranks(
            route_without_transformer_engine, world_size=1, preload=preload, fresh=True
        )
    assert named == ["Transformer Engine's product in the router, by Megatron's own fallback"]
