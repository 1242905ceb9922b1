"""A pipeline in bf16 without ZeRO cannot load the checkpoint that it saved."""

import tempfile

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.pipe import PipelineModule

    model = PipelineModule([layer()], 1, loss_fn=lambda output, _: output.sum())
    engine = engine_for(model, bf16={"enabled": True})
    engine.train_batch(iter([(torch.ones(1, 4).bfloat16(), torch.zeros(1))]))
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        return raises(
            lambda: engine.load_checkpoint(folder), "KeyError: 0$", inside="_load_legacy_checkpoint"
        )


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
