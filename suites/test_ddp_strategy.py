"""A DDP training strategy through Booster and TorchDDPPlugin, from launch to export."""

import itertools
import os
import random
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

from components_to_test import llama, lora
from harness import DistEnv
from harness.collectives.messages import from_all_ranks
from harness.engines.colossalai.standins import cpu_device
from suites.ddp_strategy import DDPStrategy
from suites.requirements import engine_preload, needs

pytestmark = [
    needs("colossalai"),
    pytest.mark.dist(world_size=2, fresh=True, preload=engine_preload("colossalai-ddp")),
]
SHARD_MB = 2**-10


class Actor(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens)


def launched(env: DistEnv, seed: int = 7) -> DDPStrategy:
    """Leaves the harness's group, so that the strategy makes its own from the variables."""
    cpu_device.install_accelerator(env.device)
    # While this lives, the new rendezvous shares its server, which listens on loopback only.
    loopback_store = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    strategy = DDPStrategy(seed)
    del loopback_store
    return strategy


def test_a_missing_variable_is_named(dist_env: DistEnv) -> None:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        value = os.environ.pop(name)
        with pytest.raises(RuntimeError, match=f"'{name}'"):
            DDPStrategy(seed=0)
        os.environ[name] = value


def test_one_seed_gives_every_rank_the_same_streams(dist_env: DistEnv) -> None:
    def draws() -> list[tuple[float, ...]]:
        return from_all_ranks((random.random(), numpy.random.rand(), torch.rand(()).item()))

    assert all(ours != theirs for ours, theirs in zip(*draws(), strict=True))
    launched(dist_env)
    ours, theirs = draws()
    assert ours == theirs


def test_ranks_get_disjoint_samples_in_a_new_order_each_epoch(dist_env: DistEnv) -> None:
    loader = launched(dist_env).loader(range(22), batch_size=4)
    epochs = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        batches = [batch.tolist() for batch in loader]
        assert [len(batch) for batch in batches] == [4, 4]
        ours, theirs = from_all_ranks([sample for batch in batches for sample in batch])
        assert len({*ours, *theirs}) == 16
        epochs.append(batches)
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("shard_mb", [None, SHARD_MB], ids=["whole", "shards"])
def test_an_actors_model_is_exported_for_from_pretrained(
    dist_env: DistEnv, tmp_path: Path, shard_mb: float | None
) -> None:
    strategy = launched(dist_env)
    build, train, _, _, criterion = llama.components()
    actor = Actor(build())
    assert any(name.startswith("model.model.") for name in actor.state_dict())  # the trap
    prepared, optimizer = strategy.prepare(actor, torch.optim.AdamW(actor.parameters()))
    tokens, labels = (
        each.to(dist_env.device) for each in next(itertools.islice(train, dist_env.rank, None))
    )
    strategy.backward(criterion(prepared(tokens), labels), optimizer)
    optimizer.step()
    assert strategy.unwrap(prepared) is actor

    tmp_path = from_all_ranks(tmp_path)[0]  # each node has one of its own
    strategy.export(prepared, tmp_path, shard_mb)
    assert (len(list(tmp_path.glob("*.bin"))) > 1) == (shard_mb is not None)
    model_class: Any = type(actor.model)
    loaded, report = model_class.from_pretrained(
        tmp_path, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    assert torch.equal(loaded.to(dist_env.device)(tokens).logits, actor(tokens).logits)


def test_shards_join_back_with_every_tensor_once(dist_env: DistEnv) -> None:
    strategy = launched(dist_env)
    model = lora.components()[0]()
    prepared, _ = strategy.prepare(model, torch.optim.SGD(model.parameters()))
    trainable = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    assert len(trainable) < len(model.state_dict())
    for expected, trainable_only in ((model.state_dict(), False), (trainable, True)):
        shards = strategy.state_dict_shards(prepared, SHARD_MB / 4, trainable_only)
        assert len(shards) > 1
        assert sorted(name for shard in shards for name in shard) == sorted(expected)
        joined = {name: tensor for shard in shards for name, tensor in shard.items()}
        torch.testing.assert_close(joined, dict(expected), rtol=0, atol=0)
