"""Under the zero-bubble pipeline, BERT's last layers are dealt to the wrong stage."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, tiny_model, train_step, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    boosted = boost(tiny_model("bert"), **zero_bubble(2))
    return raises(
        lambda: train_step(boosted, micro_batches=2),
        "argument 'weight' .* must be Tensor, not NoneType",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
