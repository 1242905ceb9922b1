"""Clipping counts too little of the gradient of GPT-2's fused tensor-parallel layers."""

from verdict import conclude

import torch

from colossalai_hybrid_training import batch_for, boost, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("gpt2"), tp_size=2, max_norm=1.0)
    train_step(boosted)
    plain = tiny_model("gpt2")
    plain(**batch_for(plain, 1)).loss.backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
    actual = boosted.optimizer.get_grad_norm()
    print(f"rank {rank}: expected a gradient norm of {expected:.5f}, actual {actual:.5f}")
    return abs(actual / expected - 1) > 1e-4


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
