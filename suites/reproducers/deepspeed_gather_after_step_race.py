"""ZeRO-3's first all-gather of a pass does not wait for the optimizer's step."""

from verdict import conclude

import torch

from racing import features, races_in, small_network


def program() -> None:
    import deepspeed

    zero = {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero | {"reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # whose synchronize hides the race
    }
    model = small_network()
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(3):
        engine.backward(engine(features()).sum())
        engine.step()


if __name__ == "__main__":
    conclude(races_in("_all_gather_dtype", program))
