"""ZeRO in a pipeline hangs if one stage has no gradient in a parameter group."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, train_step
from colossalai_on_cpu import run
from launching import hangs


def bug_shows(rank: int, world_size: int) -> bool:
    model = tiny_model("llama")
    # A rate of its own for the embedding, which only the first stage holds.
    embedding = model.get_input_embeddings().weight
    others = [parameter for parameter in model.parameters() if parameter is not embedding]
    groups = [{"params": others}, {"params": [embedding], "lr": 0.1}]
    boosted = boost(model, groups, pp_size=2, num_microbatches=2, zero_stage=1, precision="bf16")
    return hangs(lambda: train_step(boosted, micro_batches=2), inside="_compute_grad_norm")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
