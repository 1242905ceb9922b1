"""With offload in fp16, Muon's step is halved when the loss scale grows."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, OFFLOAD, differs, muon_step, run


def bug_shows(rank: int) -> bool:
    def second_step(loss_scale_window: int) -> float:
        return muon_step(
            [torch.eye(4)] * 2,
            stage=2,
            fp16=FP16 | {"loss_scale_window": loss_scale_window},
            zero_optimization=OFFLOAD,
            zero_force_ds_cpu_optimizer=False,
        )[0, 0].item()

    if abs(steady := second_step(1000)) < 0.1:
        raise RuntimeError(f"a step of {steady:g} under a steady scale, which is another bug")
    return differs("step as the scale grows", steady, second_step(1))


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
