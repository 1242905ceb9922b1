"""With hpZ, the forward pass after load_checkpoint reads the weights from before it."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run, shared_folder, train_step


def bug_shows(rank: int) -> bool:
    zero = {"stage": 3, "zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
    saving, loading = (engine_for(layer(), zero_optimization=zero) for _ in range(2))
    train_step(saving)
    with shared_folder() as folder:
        saving.save_checkpoint(folder)
        loading.load_checkpoint(folder)
    return differs("output after loading", 0.0, loading(torch.ones(4)).item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
