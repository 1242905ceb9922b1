"""A pipeline cannot evaluate a model with tied weights, except under no_sync."""

from verdict import conclude, raises

import torch

from colossalai_hybrid_training import batch_for, boost, tiny_model
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    booster, model, _ = boost(tiny_model("gpt2"), pp_size=2, num_microbatches=2)
    batches = iter([batch_for(model.unwrap(), 2)])
    with torch.no_grad():
        return raises(
            lambda: booster.execute_pipeline(batches, model, lambda out, _: out.loss),
            "Invalid function argument",
            inside="sync_shared_params",
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
