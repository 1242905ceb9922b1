"""With use_orig_params, FSDP writes into a flat gradient on a stream that nothing waits for."""

from verdict import conclude

from torch.distributed.fsdp import FullyShardedDataParallel

from racing import features, races_in, small_network


def program() -> None:
    network = small_network().cuda()
    network[1].requires_grad_(False)
    model = FullyShardedDataParallel(network, use_orig_params=True)
    for _ in range(2):
        model(features()).sum().backward()


if __name__ == "__main__":
    conclude(races_in("_writeback_tensor", program))
