"""With its default chunk size, Gemini overweights the earlier micro-batches of a small model."""

from verdict import conclude

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, first_gradient, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), enable_gradient_accumulation=True, min_chunk_size_m=32)
    backward(model, optimizer)
    backward(model, optimizer)
    optimizer.step()
    used = first_gradient(optimizer)
    print(f"sum of two gradients of 1: expected 2, got {used:.3g}")
    return abs(used - 2) > 0.01


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
