"""ZeRO under fp16 autocast skips an overflowing step, but keeps the scale that overflowed."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    engine = engine_for(layer(), torch_autocast=FP16_AUTOCAST, zero_optimization={"stage": 2})
    scaler = engine.optimizer.torch_autocast_gradscaler
    first_scale = scaler.get_scale()
    engine.backward(engine(torch.full([4], 100.0)).float().sum())
    engine.step()
    return differs("scale after an overflow", first_scale / 2, scaler.get_scale())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
