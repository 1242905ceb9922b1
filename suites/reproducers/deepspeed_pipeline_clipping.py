"""A pipeline in fp32 without ZeRO clips by the norm of its first stage alone."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, run


def bug_shows(rank: int) -> bool:
    from deepspeed.pipe import PipelineModule

    first, second = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    torch.nn.init.constant_(first.weight, 4.0)
    torch.nn.init.constant_(second.weight, 3.0)
    model = PipelineModule([first, second], 2, loss_fn=lambda output, _: output.sum())
    engine = engine_for(model, gradient_clipping=1.0)
    # The gradients are 3 and 4, whose norm is 5.
    engine.train_batch(iter([(torch.ones(1, 1), torch.zeros(1))]))
    return rank == 0 and differs("clipped gradient", 3 / 5, 4 - first.weight.item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
