"""Under tensor parallelism, a recomputed block draws other dropout masks than it did before."""

from verdict import conclude

from colossalai_dropout_masks import masks_of
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    first, again = masks_of("transformer.h.0.attn.resid_dropout", recompute=True)
    share = (first != again).float().mean().item()
    print(f"expected the forward pass's mask again, actual {share:.0%} of it differs")
    return share > 0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
