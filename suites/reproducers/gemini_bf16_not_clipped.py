"""Gemini does not clip bf16 gradients that HybridAdam steps on the CPU."""

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, first_gradient, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), max_norm=1.0, offload_optim_frac=1.0)
    backward(model, optimizer, gradient=8.0)  # a norm of 16
    optimizer.step()
    used = first_gradient(optimizer)
    print(f"clipped gradient: expected 0.5, got {used:.3g}")
    return abs(used - 0.5) > 0.01


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
