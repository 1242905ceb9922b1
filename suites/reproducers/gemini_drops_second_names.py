"""Gemini's state dict has a shared module under its first name only, so a strict load fails."""

from verdict import conclude

from torch import nn

from colossalai_on_cpu import run
from gemini_on_cpu import boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    shared = ones()
    plain = nn.ModuleDict({"encoder": shared, "decoder": shared})
    expected = list(plain.state_dict())
    model, _optimizer = boost(plain)
    saved = list(model.state_dict())
    print(f"saved names: expected {expected}, got {saved}")
    return saved != expected


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
