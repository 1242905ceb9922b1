"""Lightning builds DDP on a side stream, and the first pass does not wait for its broadcast."""

from verdict import conclude

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy

from racing import features, races_in, small_network


def program() -> None:
    devices = [torch.device("cuda", index) for index in range(2)]
    environment = LightningEnvironment()
    strategy = DDPStrategy(parallel_devices=devices, cluster_environment=environment)
    strategy.setup_module(small_network().cuda())(features())


if __name__ == "__main__":
    conclude(races_in("_sync_params_and_buffers", program))
