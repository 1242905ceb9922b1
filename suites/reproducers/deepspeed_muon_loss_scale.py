"""In fp16, a step that overflows and is skipped changes the direction of Muon's next one."""

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16, differs, muon_step, run


def bug_shows(rank: int) -> bool:
    # With a momentum of 0.5, the last gradient outweighs the first, unless that counts twice.
    first, overflowing, last = torch.eye(4), torch.eye(4) * torch.inf, torch.eye(4) / -4
    expected, actual = (
        muon_step(gradients, stage=2, fp16=FP16)[0, 0].item()
        for gradients in ([first, last], [first, overflowing, last])
    )
    if abs(expected) < 0.1:
        raise RuntimeError(f"a step of {expected:g} without any overflow, which is another bug")
    return differs("last step", expected, actual)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
