"""A pipeline sums the gradients of its micro-batches, where it should average them."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.pipe import PipelineModule

    model = PipelineModule([only := layer()], 1, loss_fn=lambda output, _: output.sum())
    engine = engine_for(model, gradient_accumulation_steps=2)
    engine.train_batch(iter([(torch.ones(1, 4), torch.zeros(1))] * 2))
    return differs("mean gradient", 1.0, 1 - only.weight[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
