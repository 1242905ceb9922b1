"""With overlap_allgather, a sequence-parallel zero-bubble pipeline leaves weights unmoved."""

from verdict import conclude

from colossalai_hybrid_training import boost, sequence_parallel, tiny_model, train_step, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    options = {"zero_stage": 1, "precision": "bf16", "overlap_allgather": True}
    options |= {"enable_flash_attention": True, **sequence_parallel("split_gather")}
    boosted = boost(tiny_model("llama"), **options | zero_bubble(2))
    masters = boosted.optimizer.param_groups[0]["params"]
    before = [master.clone() for master in masters]
    train_step(boosted, micro_batches=2)
    unmoved = [master for master, old in zip(masters, before, strict=True) if master.equal(old)]
    state = boosted.optimizer.unwrap().state
    kinds = {type(state[master]["momentum_buffer"]).__name__ for master in unmoved}
    print(f"rank {rank}: expected no unmoved master, actual {len(unmoved)}, with momenta {kinds}")
    return bool(unmoved)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
