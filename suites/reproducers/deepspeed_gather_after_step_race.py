"""ZeRO-3's first all-gather of a pass does not wait for the optimizer's step."""

from verdict import conclude

from racing import deepspeed_engine, features, races_in, small_network


def program() -> None:
    zero = {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": 0}
    timers = {"throughput": {"enabled": False}}  # whose synchronize hides the race
    engine = deepspeed_engine(small_network(), zero | {"reduce_bucket_size": 1000}, timers=timers)
    for _ in range(3):
        engine.backward(engine(features()).sum())
        engine.step()


if __name__ == "__main__":
    conclude(races_in("_all_gather_dtype", program))
