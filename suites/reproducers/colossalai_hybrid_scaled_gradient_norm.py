"""In fp16, the hybrid plugin's get_grad_norm is the norm times the loss scale."""

import math

from verdict import conclude

import torch

from colossalai_hybrid_training import batch_for, boost, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    plain = tiny_model("llama")
    plain(**batch_for(plain, 1)).loss.backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()

    boosted = boost(tiny_model("llama"), precision="fp16", initial_scale=1024, max_norm=1.0)
    train_step(boosted)
    actual = float(boosted.optimizer.get_grad_norm())
    print(f"gradient norm: expected {expected:.4g}, actual {actual:.4g}")
    return not math.isclose(actual, expected, rel_tol=0.05)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
