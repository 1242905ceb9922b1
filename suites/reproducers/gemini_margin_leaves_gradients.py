"""With accumulation, gpu_margin_mem_ratio moves masters away from their gradients. Needs 2 GPUs."""

from verdict import conclude, raises

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(
        ones(), placement_policy="auto", gpu_margin_mem_ratio=0.5, enable_gradient_accumulation=True
    )
    backward(model, optimizer)
    return raises(optimizer.step, "not on the same device|expected input to be on cuda")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
