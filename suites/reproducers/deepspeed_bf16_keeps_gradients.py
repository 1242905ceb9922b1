"""Stage 0 in bf16 never clears its gradients."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, layer, run


def bug_shows(rank: int) -> bool:
    model = layer()
    sgd = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = engine_for(model, sgd, bf16={"enabled": True})
    masters = [1.0]
    for _ in range(2):
        engine.backward(engine(torch.ones(4).bfloat16()).sum())
        engine.step()
        masters.append(sgd.param_groups[0]["params"][0].flatten()[0].item())
    first, second = masters[1] - masters[0], masters[2] - masters[1]
    return differs("the second step, as a multiple of the first", 1.0, second / first)


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
