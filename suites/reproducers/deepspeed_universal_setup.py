"""What the reproducers of a universal checkpoint's wrong weights share."""

from typing import Any

import torch

from deepspeed_on_cpu import (
    LOAD_UNIVERSAL,
    differs,
    engine_for,
    through_universal,
    train_step,
)


def engine_with(seed: int, frozen: bool, round_robin: bool, **config: Any) -> Any:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
    model[0].requires_grad_(not frozen)
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
    zero = {"stage": 2, "round_robin_gradients": round_robin}
    return engine_for(model, optimizer, zero_optimization=zero, **config)


def output_differs(what: str, frozen: bool, round_robin: bool) -> bool:
    saving = engine_with(0, frozen, round_robin)
    loading = engine_with(1, frozen, False, checkpoint=LOAD_UNIVERSAL)
    train_step(saving)
    through_universal(saving, loading)
    saved, loaded = (engine(torch.ones(4)).sum().item() for engine in (saving, loading))
    return differs(f"output after loading, with {what}", saved, loaded)


def differs_only_with(what: str, frozen: bool, round_robin: bool) -> bool:
    if output_differs("nothing special", frozen=False, round_robin=False):
        raise RuntimeError("the checkpoint is wrong for another reason")
    return output_differs(what, frozen, round_robin)
