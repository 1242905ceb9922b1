"""A saved optimizer holds the state of GPT-2's fused QKV layer in the ranks' order."""

import tempfile

from verdict import conclude

import torch

from colossalai_hybrid_training import batch_for, boost, tiny_model, train_step
from colossalai_on_cpu import run

TENSOR = "transformer.h.0.attn.c_attn.weight"


def bug_shows(rank: int, world_size: int) -> bool:
    plain = tiny_model("gpt2")
    plain(**batch_for(plain, 1)).loss.backward()
    expected = plain.get_parameter(TENSOR).grad  # the momentum after one step
    position = list(dict(plain.named_parameters())).index(TENSOR)

    boosted = boost(tiny_model("gpt2"), tp_size=2)
    train_step(boosted)
    with tempfile.TemporaryDirectory() as folder:
        boosted.booster.save_optimizer(boosted.optimizer, f"{folder}/optimizer.pt")
        if rank != 0:
            return False
        saved = torch.load(f"{folder}/optimizer.pt", "cpu", weights_only=True)
    actual = saved["state"][position]["momentum_buffer"]
    error = ((actual - expected).norm() / expected.norm()).item()
    print(f"rank {rank}, saved momentum of {TENSOR}: expected an error of 0%, actual {error:.0%}")
    return error > 0.01


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
