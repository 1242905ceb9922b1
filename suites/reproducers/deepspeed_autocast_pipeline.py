"""Under fp16 autocast, a pipeline's earlier stages cannot step: their scalers never scaled."""

from verdict import conclude, raises

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    from deepspeed.pipe import PipelineModule

    layers = [torch.nn.Linear(4, 4), layer()]
    model = PipelineModule(layers, 2, loss_fn=lambda output, _: output.float().sum() / 1024)
    engine = engine_for(model, torch_autocast=FP16_AUTOCAST)
    # A rank that has failed could not join the broadcast of the loss that ends a batch.
    engine._aggregate_total_loss = lambda: None
    batches = iter([(torch.ones(1, 4), torch.zeros(1))])
    return raises(lambda: engine.train_batch(batches), "_scale is None")


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
