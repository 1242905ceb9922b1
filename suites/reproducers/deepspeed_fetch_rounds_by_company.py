"""Under autocast, stage 3's all-reduce fetch rounds a weight or not, by what is fetched with it."""

from typing import Any

from verdict import conclude

import torch

from deepspeed_on_cpu import FP16_AUTOCAST, engine_for, run


def bug_shows(rank: int) -> bool:
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_use_all_reduce_for_fetch_params": True,
    }
    engine_for(model, torch_autocast=FP16_AUTOCAST, zero_optimization=zero)
    weights: list[Any] = list(model.parameters())
    fetched = []
    for company in (weights[:1], weights):
        weights[0].all_gather_coalesced(company).wait()
        fetched.append(weights[0].detach().clone())
        weights[0].partition(company)
    difference = (fetched[0] - fetched[1]).abs().max().item()
    print(f"expected the same weight alone and in company, actual a difference of {difference:g}")
    return difference > 0


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
