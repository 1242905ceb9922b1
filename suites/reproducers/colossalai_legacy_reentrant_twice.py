"""Legacy ZeRO writes into freed memory if a weight is in two reentrant checkpoint segments."""

import contextlib
from collections.abc import Callable
from unittest.mock import Mock

from verdict import conclude

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from colossalai_legacy_setup import build
from colossalai_on_cpu import run
from launching import end_with_bug


class Twice(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        for _ in range(2):
            features = checkpoint(super().forward, features, use_reentrant=True)
        return features


def without_assert(hook: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        with contextlib.suppress(AssertionError):
            hook(*arguments)

    return call


def bug_shows(rank: int, world_size: int) -> bool:
    if not torch.cuda.is_available():
        from colossalai.legacy.zero.sharded_model.zero_hook import ZeroHook

        vars(torch.cuda).update(current_stream=Mock(), stream=contextlib.nullcontext)
        # Each asserts, as its last act on this one weight, that the weight is on a GPU.
        for name in ("pre_fwd_exec", "pre_bwd_exec"):
            setattr(ZeroHook, name, without_assert(getattr(ZeroHook, name)))
    model, optimizer = build(lambda: Twice(1, 1, bias=False))
    weight = next(model.parameters())

    def before_accumulating(gradient: Tensor) -> None:
        if weight.grad is not None and weight.grad.untyped_storage().size() == 0:
            print("expected a gradient to add to, actual one whose memory was freed")
            end_with_bug()

    weight.register_hook(before_accumulating)
    optimizer.backward(model(torch.ones(1, 1, device=weight.device, requires_grad=True)).sum())
    print("expected a backward pass, and got one")
    return False


if __name__ == "__main__":
    conclude(run(bug_shows, world_size=1))
