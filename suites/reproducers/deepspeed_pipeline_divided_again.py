"""Each stage of a pipeline divides the gradient by the number of micro-batches again."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, run


def bug_shows(rank: int) -> bool:
    from deepspeed.pipe import PipelineModule

    layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    for each in layers:
        torch.nn.init.ones_(each.weight)
    model = PipelineModule(layers, 2, loss_fn=lambda output, _: output.sum())
    engine = engine_for(model, gradient_accumulation_steps=2)
    engine.train_batch(iter([(torch.ones(1, 1), torch.zeros(1))] * 2))
    steps = torch.zeros(2)
    steps[rank] = 1 - layers[rank].weight.item()
    torch.distributed.all_reduce(steps)
    return differs("the first stage's gradient, as the last's", steps[1].item(), steps[0].item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
