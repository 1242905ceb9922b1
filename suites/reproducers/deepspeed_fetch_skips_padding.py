"""Stage 3's all-reduce fetch adds one weight's unwritten padding to the next."""

from verdict import conclude

import torch

from deepspeed_on_cpu import differs, engine_for, run


def bug_shows(rank: int) -> bool:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # which shows unwritten memory as NaN
    model, features = torch.nn.Linear(3, 3), torch.ones(3)
    expected = model(features).sum().item()
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    zero["stage3_use_all_reduce_for_fetch_params"] = True
    engine = engine_for(model, zero_optimization=zero)
    return differs("output", expected, engine(features).sum().item())


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=2))
