"""With its default chunk size, Gemini cannot train a small model if all ranks are replicas."""

from colossalai_on_cpu import run
from gemini_on_cpu import backward, boost, ones


def bug_shows(rank: int, world_size: int) -> bool:
    model, optimizer = boost(ones(), extra_dp_size=world_size, min_chunk_size_m=32)
    try:
        backward(model, optimizer)
    except (TypeError, RuntimeError) as error:
        print(f"expected a backward pass, got {error!r}")
        return True
    print("expected a backward pass, and got one")
    return False


if __name__ == "__main__":
    run(bug_shows, world_size=2)
