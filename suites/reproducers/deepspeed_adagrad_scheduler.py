"""After a resume under ZeRO, a client's scheduler no longer changes Adagrad's rate."""

import tempfile

from verdict import conclude

import deepspeed
import torch

from deepspeed_on_cpu import differs, layer, run, train_step


def bug_shows(rank: int) -> bool:
    model = layer()
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "Adagrad", "params": {"lr": 1.0}},
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
        },
    )
    train_step(engine)
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder)
    train_step(engine)
    return differs("rate after two steps", 0.25, engine.optimizer.param_groups[0]["lr"])


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
