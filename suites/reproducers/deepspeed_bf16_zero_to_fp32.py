"""zero_to_fp32 cannot read the checkpoint of stage 1 in bf16 with fp32 accumulation."""

import tempfile

from verdict import conclude, raises

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as convert

    precision = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = engine_for(layer(), zero_optimization={"stage": 1}, **precision)
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        return raises(lambda: convert(folder), "is not a zero checkpoint")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
