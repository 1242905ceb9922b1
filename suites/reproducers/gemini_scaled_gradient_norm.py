"""In fp16, Gemini reports the norm of the scaled gradients."""

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), precision="fp16", max_norm=1.0, initial_scale=64)
    backward(model, optimizer)
    optimizer.step()
    norm = optimizer.get_grad_norm()
    print(f"gradient norm: expected 2, got {norm:g}")
    return abs(norm - 2) > 0.01


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
