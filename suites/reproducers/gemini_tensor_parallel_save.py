"""With tp_size, Gemini cannot save the optimizer's state of a sharded chunk."""

from verdict import conclude, raises

from colossalai_hybrid_training import tiny_model
from colossalai_on_cpu import run
from gemini_tensor_parallel import trained


def bug_shows(rank: int, world_size: int) -> bool:
    return raises(
        trained(tiny_model("llama")).state_dict,
        "sharding specs with different length",
        inside="collect_states",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
