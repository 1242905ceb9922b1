"""For users of ColossalAI's ZeroInitContext, which changes nn.Module for the whole process."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def module_class_restored() -> Iterator[None]:
    """Undoes what ZeroInitContext leaves on nn.Module, such as a broken `load_state_dict`."""
    before = dict(vars(nn.Module))
    try:
        yield
    finally:
        for name, value in list(vars(nn.Module).items()):
            if name not in before:
                delattr(nn.Module, name)
            elif value is not before[name]:
                setattr(nn.Module, name, before[name])
