"""Stage 0 in 16 bits cannot save Adagrad."""

import tempfile

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    engine = engine_for(model, torch.optim.Adagrad(model.parameters()), bf16={"enabled": True})
    with tempfile.TemporaryDirectory() as folder:
        return raises(
            lambda: engine.save_checkpoint(folder), "KeyError: [0-9]+$", inside="state_dict"
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
