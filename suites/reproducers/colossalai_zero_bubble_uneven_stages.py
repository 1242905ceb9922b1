"""Without tensor parallelism, boosting for the zero-bubble pipeline hangs on uneven stages."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, zero_bubble
from colossalai_on_cpu import run
from launching import hangs


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("llama", layers=5)
    options = zero_bubble(2) | {"tp_size": 1}
    return hangs(lambda: boost(model, **options), inside="is_randomizer_index_synchronized")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
