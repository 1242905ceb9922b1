"""With a part of the optimizer offloaded, each Gemini picks other chunks for it. Needs a GPU."""

from verdict import conclude

from torch import nn

from colossalai_on_cpu import run
from gemini_on_cpu import boost


def offloaded() -> list[int]:
    layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(16)))
    model, _ = boost(layers, offload_optim_frac=0.5)
    devices = (model.grads_device[weight] for weight in model.parameters())
    return [number for number, device in enumerate(devices) if device.type == "cpu"]


def bug_shows(rank: int, world_size: int) -> bool:
    first, second = offloaded(), offloaded()
    print(f"layers stepped on the CPU, built a second time: expected {first}, got {second}")
    return first != second


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
