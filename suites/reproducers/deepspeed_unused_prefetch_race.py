"""ZeRO-3 frees the buffers of a prefetch that went unused while NCCL still works on them."""

from verdict import conclude

from racing import deepspeed_engine, features, races_in, small_network


def program() -> None:
    zero = {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": 0}
    zero |= {"stage3_max_reuse_distance": 0, "stage3_allgather_sequential": True}
    autocast = {"enabled": True, "dtype": "bfloat16"}
    model = small_network()
    engine = deepspeed_engine(model, zero | {"reduce_bucket_size": 1000}, torch_autocast=autocast)
    for step in range(4):
        if step == 3:
            del model[1]  # as a branch that is not taken
        engine.backward(engine(features()).sum())
        engine.step()


if __name__ == "__main__":
    conclude(races_in("_clean_inflight_param_registry", program))
