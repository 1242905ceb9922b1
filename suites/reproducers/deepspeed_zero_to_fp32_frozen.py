"""zero_to_fp32 leaves out the frozen weights of a stage 1 checkpoint."""

import tempfile

from verdict import conclude

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False).requires_grad_(False), layer())
    engine = engine_for(
        model, torch.optim.SGD(model[1].parameters()), zero_optimization={"stage": 1}
    )
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        names = sorted(get_fp32_state_dict_from_zero_checkpoint(folder))
    print(f"expected {sorted(model.state_dict())}, actual {names}")
    return names != sorted(model.state_dict())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
