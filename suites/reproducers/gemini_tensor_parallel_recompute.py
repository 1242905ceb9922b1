"""With tp_size and non-reentrant checkpointing, Gemini's backward pass reads freed weights."""

from verdict import conclude, raises

from colossalai_hybrid_training import tiny_model
from colossalai_on_cpu import run
from gemini_tensor_parallel import trained


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return raises(lambda: trained(model), "its data is not allocated yet", inside="backward")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
