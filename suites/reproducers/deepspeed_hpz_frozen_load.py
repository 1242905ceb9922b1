"""With hpZ, the forward pass after load_checkpoint reads the frozen weights from before it."""

from typing import Any

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, run, shared_folder


def engine_with(frozen_value: float) -> Any:
    """Its output for an input of ones is 16 times `frozen_value`."""
    frozen, trained = torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.constant_(frozen.weight, frozen_value).requires_grad_(False)
    torch.nn.init.ones_(trained.weight)
    zero = {"stage": 3, "zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
    optimizer = torch.optim.SGD(trained.parameters(), lr=1.0)
    return engine_for(torch.nn.Sequential(frozen, trained), optimizer, zero_optimization=zero)


def bug_shows(rank: int) -> bool:
    saving, loading = engine_with(1.0), engine_with(5.0)
    with shared_folder() as folder:
        saving.save_checkpoint(folder)
        loading.load_checkpoint(folder)
    saved, loaded = (engine(torch.ones(4)).item() for engine in (saving, loading))
    return differs("output after loading", saved, loaded)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
