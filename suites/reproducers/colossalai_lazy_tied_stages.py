"""Under LazyInitContext, two pipeline stages draw their tied embedding apart."""

from typing import Any

from verdict import conclude

import torch.distributed as dist

from colossalai_hybrid_training import boost, tiny_model
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    from colossalai.lazy import LazyInitContext

    with LazyInitContext():
        model = tiny_model("gpt2")
    booster, _, _ = boost(model, tp_size=2, pp_size=2, num_microbatches=2)
    stage, shard = booster.plugin.stage_manager.stage, dist.get_rank(booster.plugin.tp_group)
    weight = (model.lm_head if stage else model.transformer.wte).weight.detach().cpu()
    held: list[Any] = [None] * world_size
    dist.all_gather_object(held, ((stage, shard), weight.tolist()))
    embedding, head = (weight.new_tensor(dict(held)[each, shard]) for each in (0, 1))
    share = ((embedding - head).norm() / embedding.norm()).item()
    print(f"expected the head to equal the embedding, actual {share:.0%} apart")
    return share > 0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
