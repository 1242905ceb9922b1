"""Under the MoE plugin's ZeRO, each expert-parallel rank clips by a wrong norm of its own."""

from verdict import conclude

import torch

from colossalai_hybrid_training import batch_for, boost, tiny_mixtral, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_mixtral(), ep_size=2, zero_stage=1, precision="bf16", max_norm=1.0)
    train_step(boosted)  # both ranks read the same batch
    plain = tiny_mixtral()
    plain(**batch_for(plain, 1)).loss.backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
    actual = boosted.optimizer.get_grad_norm()
    print(f"rank {rank}: expected a gradient norm of {expected:.3f}, actual {actual:.3f}")
    return abs(actual / expected - 1) > 0.05


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
