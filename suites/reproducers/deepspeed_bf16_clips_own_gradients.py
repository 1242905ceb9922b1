"""BF16_Optimizer clips only the gradients of the parameters that this rank used."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


class Routed(torch.nn.ModuleList):
    def forward(self, index: int) -> torch.Tensor:
        return self[index](torch.full((4,), 8.0).bfloat16()).sum()


def bug_shows(rank: int) -> bool:
    """Each rank steps one layer, and uses the other."""
    model = Routed([layer(), layer()])
    engine = engine_for(
        model,
        bf16={"enabled": True},
        data_types={"grad_accum_dtype": "fp32"},
        zero_optimization={"stage": 1},
        gradient_clipping=1.0,
    )
    engine.backward(engine(1 - rank))
    engine.step()
    moved = 1 - torch.cat([weight.float() for weight in model.parameters()])
    if not moved.any():
        raise RuntimeError("no weight moved, which is another bug")
    return differs("the norm of a clipped step", 1.0, moved.norm().item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
