"""With max_prefetch, an evaluation pass frees chunks whose all-gather it has not waited for."""

from typing import Any

from verdict import conclude

import torch
from torch import nn

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost
from launching import end_with_bug


def bug_shows(rank: int, world_size: int) -> bool:
    layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(6)))
    model, optimizer = boost(layers, max_prefetch=2)
    backward(model, optimizer)
    optimizer.step()
    release = model.chunk_manager.release_chunk

    def release_if_arrived(chunk: Any) -> None:
        if chunk in model.gemini_manager.async_works:
            print("expected a wait, actual the release of a chunk that is being gathered")
            end_with_bug()  # before the all-gather writes into freed memory
        release(chunk)

    model.chunk_manager.release_chunk = release_if_arrived
    with torch.no_grad():
        model(torch.ones(1, 4, device=next(layers.parameters()).device))
    print("expected a wait for each chunk, and got it")
    return False


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
