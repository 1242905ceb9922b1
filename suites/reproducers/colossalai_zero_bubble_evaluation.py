"""The zero-bubble pipeline cannot run a pass without gradients."""

from verdict import conclude, raises

import torch

from colossalai_hybrid_training import batch_for, boost, tiny_model, zero_bubble
from colossalai_on_cpu import run


def bug_shows(rank: int, world_size: int) -> bool:
    booster, model, _ = boost(tiny_model("llama"), **zero_bubble(2))
    batches = iter([batch_for(model.unwrap(), 2)])
    with torch.no_grad():
        return raises(
            lambda: booster.execute_pipeline(batches, model, lambda out, _: out.loss),
            "'list' object has no attribute 'type'",
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=4))
