"""Under sequence parallelism, Mixtral's forward pass reads an attribute that the model lacks."""

from verdict import conclude, raises

from colossalai_hybrid_training import boost, sequence_parallel, tiny_model, train_step
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("mixtral")
    model.config.num_key_value_heads = model.config.num_attention_heads
    options = sequence_parallel("split_gather")
    return raises(
        lambda: train_step(boost(type(model)(model.config), **options)),
        "has no attribute '_attn_implementation'",
    )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
