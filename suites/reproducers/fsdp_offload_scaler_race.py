"""With CPU offload, ShardedGradScaler unscales by a factor that may not have reached the CPU."""

from verdict import conclude

import torch
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from racing import features, races_in, small_network


def program() -> None:
    device, offload = torch.cuda.current_device(), CPUOffload(offload_params=True)
    model = FullyShardedDataParallel(small_network(), cpu_offload=offload, device_id=device)
    scaler = ShardedGradScaler()
    scaler.scale(model(features()).sum()).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))


if __name__ == "__main__":
    conclude(races_in("_unscale_grads_", program))
