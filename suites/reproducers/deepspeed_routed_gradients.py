"""Stage 1 averages the gradients of different layers when ranks use different ones."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    class Experts(torch.nn.ModuleList):
        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            return self[rank](inputs)

    experts = Experts([layer(), layer()])
    engine = engine_for(experts, zero_optimization={"stage": 1})
    # Each layer's mean gradient is half of its own rank's: 1 for the first, 3 for the second.
    engine.backward(engine(torch.full([4], 2.0 + 4 * rank)).sum())
    engine.step()
    first, _ = experts.parameters()
    return differs("first layer's weight", 0.0, first[0, 0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
