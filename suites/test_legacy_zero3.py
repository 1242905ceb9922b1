"""ColossalAI's legacy ZeRO-3 stays finite, on a model that calls one layer twice."""

import itertools
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn

from components_to_test.registry import ModelBuilder, non_distributed_component_funcs
from harness import DistEnv, has_inf_or_nan, parameterize
from harness.building import BuildError
from harness.engines.colossalai.drivers.hybrid_adam import install_kernels, prepare_hybrid_adam
from harness.engines.colossalai.drivers.legacy_process import join_legacy_context
from harness.engines.colossalai_legacy_context import module_class_restored
from harness.ranks import resolve_backend
from suites.requirements import engine_preload, needs

pytestmark = [
    needs("colossalai"),
    # A pool of their own, because the stand-ins patch torch.cuda.
    pytest.mark.dist(preload=engine_preload("colossalai-legacy"), pool="colossalai-legacy"),
]


def build_sharded(model_builder: ModelBuilder, device: torch.device, cpu_offload: bool) -> Any:
    from colossalai.legacy.zero import BucketTensorShardStrategy, ShardedModelV2, ZeroInitContext

    strategy = BucketTensorShardStrategy()
    home = torch.device("cpu") if cpu_offload else device
    with module_class_restored(), ZeroInitContext(home, strategy, shard_param=True):
        module = model_builder(checkpoint=True)
    return ShardedModelV2(
        module,
        strategy,
        tensor_placement_policy="cpu" if cpu_offload else "auto",
        reuse_fp16_shard=True,
    )


@parameterize("cpu_offload", [True, False])
@parameterize("gpu_margin_mem_ratio", [0.0, 0.7])
def check_stays_finite(
    device: torch.device, cpu_offload: bool, gpu_margin_mem_ratio: float
) -> None:
    from colossalai.legacy.zero import ShardedOptimizerV2
    from colossalai.nn.optimizer import HybridAdam

    components = non_distributed_component_funcs.get_callable("repeated_computed_layers")
    model_builder, train_dataloader, _, _, criterion = components()
    model = build_sharded(model_builder, device, cpu_offload)
    this_rank_alone, _ = dist.new_subgroups(group_size=1)
    optimizer = ShardedOptimizerV2(
        model,
        HybridAdam(model.parameters(), lr=1e-3),
        gpu_margin_mem_ratio=gpu_margin_mem_ratio,
        initial_scale=2**5,
        mp_process_group=this_rank_alone,
    )

    rank, world_size = dist.get_rank(), dist.get_world_size()
    for data, label in itertools.islice(train_dataloader, rank, 2 * world_size, world_size):
        before = [master.payload.cpu().clone() for master in optimizer.master_params.values()]
        optimizer.zero_grad()
        optimizer.backward(criterion(model(data.to(device)).float(), label.to(device)))
        assert model.overflow_counter == 0
        optimizer.step()
        for name, parameter in model.named_parameters():
            assert not has_inf_or_nan(parameter.colo_attr.data_payload), name
        # Weights that never move are finite too.
        for old, master in zip(before, optimizer.master_params.values(), strict=True):
            assert not torch.equal(master.payload.cpu(), old)
    dist.destroy_process_group(this_rank_alone)


@pytest.fixture
def built_kernels() -> None:
    try:
        prepare_hybrid_adam(resolve_backend())
    except BuildError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("built_kernels")
@pytest.mark.dist(world_size=[1, 2])
def test_legacy_zero3_stays_finite(dist_env: DistEnv) -> None:
    join_legacy_context(dist_env.device)
    install_kernels(dist_env.device)
    check_stays_finite(device=dist_env.device)


@pytest.mark.dist(world_size=1)
@pytest.mark.xfail(
    reason="ZeroInitContext puts _load_from_state_dict back under the name load_state_dict",
    raises=AssertionError,
    strict=True,
)
def test_zero_init_context_leaves_load_state_dict_alone(dist_env: DistEnv) -> None:
    from colossalai.legacy.zero import TensorShardStrategy, ZeroInitContext

    join_legacy_context(dist_env.device)
    original = nn.Module.load_state_dict
    with module_class_restored():
        with ZeroInitContext(dist_env.device, TensorShardStrategy(), shard_param=True):
            nn.Linear(2, 2)
        assert nn.Module.load_state_dict is original
