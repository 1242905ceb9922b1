"""ds_to_universal cannot convert a model that has a scalar parameter."""

import tempfile

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, make_universal, run, train_step


def bug_shows(rank: int) -> bool:
    model = layer()
    model.scalar = torch.nn.Parameter(torch.ones(()))
    engine = engine_for(model, torch.optim.Adam(model.parameters()), zero_optimization={"stage": 1})
    train_step(engine)
    with tempfile.TemporaryDirectory() as folder:
        return raises(
            lambda: make_universal(engine, folder),
            "zero-dimensional tensor .* cannot be concatenated",
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
