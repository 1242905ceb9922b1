"""With tp_size, Gemini fails where a layer's weight and bias lie in different chunks."""

from verdict import conclude, raises

from colossalai_hybrid_training import tiny_model
from colossalai_on_cpu import run
from gemini_tensor_parallel import trained


def bug_shows(rank: int, world_size: int) -> bool:
    chunks = {1: {"chunk_size": 16, "keep_gathered": False}}
    return raises(
        lambda: trained(tiny_model("bert"), chunk_config_dict=chunks),
        "AssertionError",
        inside="copy_tensor_to_chunk_slice",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
