"""With a single replica, ZeRO counts accumulated micro-batches more than once."""

from verdict import conclude

from colossalai_hybrid_training import step_is_wrong
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = {"tp_size": 2, "zero_stage": 1, "precision": "fp16", "initial_scale": 1}
    # As in a large model, buckets are reduced before the backward pass ends.
    options["zero_bucket_size_in_m"] = 2**-11
    return step_is_wrong("llama", "lm_head.weight", micro_batches=4, **options)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
