"""ZeRO-3 frees a gradient that is still being reduced, on a rank that owns none of it."""

from verdict import conclude

import torch

from racing import features, races_in, small_network


def program() -> None:
    import deepspeed

    zero = {"stage": 3, "overlap_comm": True, "contiguous_gradients": False}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero | {"reduce_bucket_size": 1},
        "zero_allow_untested_optimizer": True,
    }
    # The last bias has one element, which rank 0 owns.
    model = small_network().append(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(2):
        engine.backward(engine(features()).sum())
        engine.step()


if __name__ == "__main__":
    conclude(races_in("partition_grads", program))
