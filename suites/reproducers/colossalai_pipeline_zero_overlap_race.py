"""Under a pipeline, the step of ZeRO does not wait for the reduction of its gradients."""

from verdict import conclude

from colossalai_hybrid_training import boost, tiny_model, train_step
from racing import races_in


def program() -> None:
    options = {"pp_size": 2, "num_microbatches": 2, "zero_stage": 1, "precision": "bf16"}
    boosted = boost(tiny_model("llama"), **options)
    for _ in range(2):
        train_step(boosted, micro_batches=2)


if __name__ == "__main__":
    conclude(races_in("_run_reduction", program))
