"""ZeRO-3 frees a gradient that is still being reduced, on a rank that owns none of it."""

from verdict import conclude

import torch

from racing import deepspeed_engine, features, races_in, small_network


def program() -> None:
    zero = {"stage": 3, "overlap_comm": True, "contiguous_gradients": False}
    # The last bias has one element, which rank 0 owns.
    model = small_network().append(torch.nn.Linear(8, 1))
    engine = deepspeed_engine(model, zero | {"reduce_bucket_size": 1})
    for _ in range(2):
        engine.backward(engine(features()).sum())
        engine.step()


if __name__ == "__main__":
    conclude(races_in("partition_grads", program))
