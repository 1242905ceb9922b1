"""With overlap_comm, stage 1 loses the gradient of a layer that the last micro-batch leaves out."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


class InTurn(torch.nn.ModuleList):
    def forward(self, index: int) -> torch.Tensor:
        return self[index](torch.full((4,), 1.0 + 2 * torch.distributed.get_rank())).sum()


def bug_shows(rank: int) -> bool:
    model = InTurn([layer(), layer()])
    zero = {"stage": 1, "overlap_comm": True}
    engine = engine_for(model, gradient_accumulation_steps=2, zero_optimization=zero)
    for index in (0, 1):
        engine.backward(engine(index))
        engine.step()
    gradient = 1 - next(model.parameters()).mean().item()
    return differs("half the mean of 1 and 3", 1.0, gradient)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
