"""The distributed optimizer's checkpoints count on the state that the fused Adams keep.

Without Transformer Engine and Apex it steps torch's Adam, which makes a tensor's state only at its
first step, and has a step count in it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from harness.engines.megatron.readers import links_of
from harness.judge.slices import local

_SETTER = "_set_main_param_and_optimizer_states"


@contextlib.contextmanager
def mended(optimizer: Any) -> Iterator[None]:
    """Around saving and loading. In fp32, loading also writes into weights that need gradients."""
    adams = (torch.optim.Adam, torch.optim.AdamW)
    links = [link for link in links_of(optimizer) if isinstance(link.optimizer, adams)]
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for link in links:
            _complete_state(link)
            setter = functools.partial(_set_all_but_the_step, link, getattr(link, _SETTER))
            stack.enter_context(mock.patch.object(link, _SETTER, setter))
        yield
    for link in links:
        _complete_state(link)


def _complete_state(link: Any) -> None:
    """For every shard, in one order on all ranks, and each with a count of its own."""
    adam = link.optimizer
    link.init_state_fn(adam)
    latest = max(float(state.get("step", 0)) for state in adam.state.values())
    for tensor in (tensor for group in adam.param_groups for tensor in group["params"]):
        state = adam.state[tensor] = adam.state.pop(tensor)
        # An empty shard is never stepped, and its count may be the one that is saved.
        count = state.get("step", 0) if local(tensor).numel() else latest
        state["step"] = torch.tensor(float(count))


def _set_all_but_the_step(link: Any, setter: Any, parameter: Any, tensors: Any) -> None:
    """Megatron has loaded that by now, from the parameter groups."""
    step = link._get_main_param_and_optimizer_states(parameter)["step"]
    setter(parameter, {**tensors, "step": step})
