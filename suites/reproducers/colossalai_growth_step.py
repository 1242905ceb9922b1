"""In fp16, the step that grows the loss scale uses half the gradient."""

from verdict import conclude

from colossalai_on_cpu import run
from colossalai_zero_setup import boost, ones, train_step


def bug_shows(rank: int, world_size: int) -> bool:
    layer = ones()
    _, model, optimizer = boost(layer, precision="fp16", growth_interval=2)
    weights = []
    for _ in range(3):
        train_step(model, optimizer)
        weights.append(layer.weight[0, 0].item())
    expected = [0.0, -1.0, -2.0]
    print(f"weight after each step: expected {expected}, got {weights}")
    return weights != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
