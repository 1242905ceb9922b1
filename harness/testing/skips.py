"""Conditions under which a test is skipped, and shows as skipped."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import pytest

from harness.ranks.devices import gpu_names

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


def skip_if_not_enough_gpus(min_gpus: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(func: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(func)
        def with_enough_gpus(*args: P.args, **kwargs: P.kwargs) -> T:
            if (gpus := len(gpu_names())) < min_gpus:
                pytest.skip(f"needs {min_gpus} GPUs, and there are {gpus}")
            return func(*args, **kwargs)

        return with_enough_gpus

    return decorate


def run_on_environment_flag(name: str) -> pytest.MarkDecorator:
    """Skip the test unless the variable ``name``, in upper case, is ``1``."""
    variable = name.upper()
    return pytest.mark.skipif(os.environ.get(variable) != "1", reason=f"needs {variable}=1")
