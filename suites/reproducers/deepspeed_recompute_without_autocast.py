"""A pipeline recomputes its layers outside the autocast that they first ran in."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.pipe import PipelineModule

    layers = [torch.nn.Linear(4, 4), layer()]
    engine = engine_for(
        PipelineModule(layers, 1, loss_fn=lambda output, _: output.sum()),
        torch_autocast={"enabled": True, "dtype": "bfloat16"},
        pipeline={"activation_checkpoint_interval": 1},
    )
    batches = iter([(torch.ones(1, 4), torch.zeros(1))])
    return raises(lambda: engine.train_batch(batches), "same dtype")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
