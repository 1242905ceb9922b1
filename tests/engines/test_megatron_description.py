"""Megatron's description of its shards, held to the same network on one rank."""

import pytest
import torch
from torch import nn

from harness.engines.catalog import missing_library
from harness.engines.layout_protocol import Chunks
from harness.engines.layouts import layout_of
from harness.engines.megatron.drivers.engine import Megatron
from harness.judge.slices import Region
from harness.ranks import run_on_ranks
from harness.ranks import settings as rank_settings
from harness.run.imports import for_one_case

pytestmark = [
    pytest.mark.skipif(bool(missing_library(Megatron)), reason="needs megatron-core"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),  # Megatron's
]

SIZES = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 4, "ffn_hidden_size": 12}
GATED = {"gated_linear_unit": True, "num_query_groups": 2}
EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False, **GATED}


def on_two_ranks(function):
    with rank_settings.overridden(backend="emulated"):
        return run_on_ranks(function, world_size=2, preload=for_one_case(Megatron.preload))


def arranged(tp=1, pp=1, virtual=None, ep=1, **settings):
    """Megatron draws each weight whole on the CPU, and cuts this rank's shard from it."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, virtual, expert_model_parallel_size=ep)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return TransformerConfig(
        **SIZES | settings,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=virtual,
        pipeline_dtype=torch.float32,
        expert_model_parallel_size=ep,
    )


def gpt(config, **stage):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return GPTModel(config, spec, 16, 8, share_embeddings_and_output_weights=True, **stage)


def shapes_in(root):
    held = layout_of(root).reader.working_weights()
    return {name: part.region.shape for name, part in held.items()}


def shapes_on_one_rank(**settings):
    return {name: tuple(p.shape) for name, p in gpt(arranged(**settings)).named_parameters()}


def assert_cut_from(whole, split, names):
    held, weights = layout_of(split).reader.working_weights(), dict(whole.named_parameters())
    for name in names:
        assert held[name].region.shape == weights[name].shape, name
        assert torch.equal(held[name].values, held[name].region.of(weights[name])), name


def split_by_tensor_parallelism(dist_env):
    settings = EXPERTS | {"moe_shared_expert_intermediate_size": 4}
    whole, split = gpt(arranged(**settings)), gpt(arranged(tp=2, **settings))
    assert_cut_from(whole, split, dict(whole.named_parameters()))
    return layout_of(split).engine


def test_gated_experts_and_grouped_queries_lie_where_megatron_cut_them_from():
    assert on_two_ranks(split_by_tensor_parallelism) == ["Megatron with tensor parallelism"] * 2


def split_into_virtual_stages(dist_env):
    whole, config = shapes_on_one_rank(), arranged(pp=2, virtual=2)
    stages = [dist_env.rank, dist_env.rank + 2]
    chunks = [gpt(config, pre_process=s == 0, post_process=s == 3, vp_stage=s // 2) for s in stages]
    return whole, shapes_in(Chunks(chunks))


def test_stages_have_global_layer_numbers_and_one_name_for_a_tied_weight():
    (whole, first), (_, last) = on_two_ranks(split_into_virtual_stages)
    assert first | last == whole
    assert first.keys() & last.keys() == {"embedding.word_embeddings.weight"}
    assert {name.split(".")[2] for name in last if ".layers." in name} == {"1", "3"}


def split_by_experts(dist_env):
    return shapes_on_one_rank(**EXPERTS), shapes_in(gpt(arranged(ep=2, **EXPERTS)))


def test_experts_have_global_numbers():
    (whole, first), (_, last) = on_two_ranks(split_by_experts)
    assert first | last == whole
    assert {name.split(".")[6] for name in last if "local_experts" in name} == {"2", "3"}


def group_experts(dist_env):
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.moe import experts

    regions = []
    for ep in (1, 2):
        config = arranged(tp=3 - ep, ep=ep, **EXPERTS)
        with pytest.MonkeyPatch.context() as patch:  # only a forward pass needs its kernels
            patch.setattr(experts.gg, "assert_grouped_gemm_is_available", lambda: None)
            grouped = experts.GroupedMLP(
                4 // ep, config, ProcessGroupCollection.use_mpu_process_groups()
            )
        held = layout_of(grouped).reader.working_weights()
        regions.append((held["weight1"].region, held["weight2"].region))
    return regions


def test_grouped_experts_are_a_stack_of_matrices():
    by_features, by_experts = on_two_ranks(group_experts)[1]
    assert by_features == (
        Region.box((4, 8, 24), {2: [range(6, 12), range(18, 24)]}),
        Region.box((4, 12, 8), {1: [range(6, 12)]}),
    )
    assert by_experts == tuple(Region.box(s, {0: [range(2, 4)]}) for s in [(4, 8, 24), (4, 12, 8)])


def own_block(config):
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    settings = {"config": config, "init_method": nn.init.normal_, "bias": False}
    return nn.ModuleDict(
        {
            "fused": ColumnParallelLinear(8, 24, **settings),
            "strided": ColumnParallelLinear(8, 24, stride=3, **settings),
            "up": ColumnParallelLinear(8, 8, **settings),
            "down": RowParallelLinear(
                8, 8, input_is_parallel=True, skip_bias_add=False, **settings
            ),
        }
    )


def split_a_scripts_own_block(dist_env):
    whole, split = own_block(arranged()), own_block(arranged(tp=2))
    assert_cut_from(whole, split, ["strided.weight", "up.weight", "down.weight"])
    return shapes_in(split)["fused.weight"]


def test_a_layer_that_a_script_may_cut_up_is_left_to_be_placed():
    assert on_two_ranks(split_a_scripts_own_block) == [(12, 8)] * 2
