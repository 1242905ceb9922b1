"""In fp16, TorchDDPPlugin cannot load the sharded optimizer that it saved."""

import tempfile

from verdict import conclude, raises

from colossalai_on_cpu import run
from colossalai_torch_plugins_setup import ddp_in_fp16


def bug_shows(rank: int, world_size: int) -> bool:
    booster, model, optimizer = ddp_in_fp16()
    weight = next(model.parameters())
    optimizer.unwrap().unwrap().state[weight]["momentum_buffer"] = weight.detach().clone()
    with tempfile.TemporaryDirectory() as folder:
        booster.save_optimizer(optimizer, folder, shard=True)
        return raises(
            lambda: booster.load_optimizer(optimizer, folder),
            "'OptimizerWrapper' object has no attribute 'state'",
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
