"""With activation checkpointing, the zero-bubble pipeline gives linear weights no gradient."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, train_step, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    train_step(boost(model, **zero_bubble(2)), micro_batches=2)
    missing = [name for name, parameter in model.named_parameters() if parameter.grad is None]
    print(f"rank {rank}: expected no parameter without a gradient, actual {len(missing)}")
    return bool(missing)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
