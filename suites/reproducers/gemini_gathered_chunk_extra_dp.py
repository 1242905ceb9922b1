"""With its default chunk size, Gemini cannot train a small model if all ranks are replicas."""

from verdict import conclude, raises

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), extra_dp_size=world_size, min_chunk_size_m=32)
    return raises(lambda: backward(model, optimizer), "NoneType", inside="reduce")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
