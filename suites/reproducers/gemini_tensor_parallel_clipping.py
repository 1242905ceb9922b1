"""With tp_size, each rank of Gemini clips by the norm of its own shards."""

from verdict import conclude

import torch.distributed as dist

from colossalai_hybrid_training import tiny_model
from colossalai_on_cpu import run
from gemini_tensor_parallel import trained


def bug_shows(rank: int, world_size: int) -> bool:
    norms = [0.0] * world_size
    dist.all_gather_object(norms, trained(tiny_model("llama"), max_norm=1.0).get_grad_norm())
    print(f"rank {rank}: expected one norm on both ranks, actual {norms[0]:.3g} and {norms[1]:.3g}")
    return max(norms) > 1.01 * min(norms)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
