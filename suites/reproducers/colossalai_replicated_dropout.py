"""Under tensor parallelism, GPT-2's ranks drop different elements of what they must hold alike."""

from typing import Any

from verdict import conclude

import torch.distributed as dist

from colossalai_dropout_masks import masks_of
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    masks: list[Any] = [None] * world_size
    dist.all_gather_object(masks, masks_of("transformer.drop", recompute=False)[0])
    share = (masks[0] != masks[1]).float().mean().item()
    print(f"expected one mask for the embeddings on both ranks, actual {share:.0%} of it differs")
    return share > 0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
