"""Stage 0 in bf16 resumes without the optimizer's state."""

import tempfile
from typing import Any

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    def engine_and_adam() -> tuple[Any, torch.optim.Adam]:
        adam = torch.optim.Adam((model := layer()).parameters())
        return engine_for(model, adam, bf16={"enabled": True}), adam

    (saving, old), (loading, new) = engine_and_adam(), engine_and_adam()
    saving.backward(saving(torch.ones(4).bfloat16()).sum())
    saving.step()
    with tempfile.TemporaryDirectory() as folder:
        saving.save_checkpoint(folder)
        loading.load_checkpoint(folder)
    saved, loaded = (sum(int(own["step"]) for own in adam.state.values()) for adam in (old, new))
    return differs("Adam's step count", saved, loaded)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
