"""Puts a function around a library's, and keeps our own errors out of the user's script."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from harness.emulated import races
from harness.engines.layouts import Unreadable
from harness.scripts.failures import explained
from harness.scripts.watching.refusing import refuse

F = TypeVar("F", bound=Callable[..., Any])


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets the original first, and then its arguments.

    The patch is a plain function, and no proxy such as wrapt's, which torch.compile fails to guard.
    """

    def patch(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return patch


def guarded(function: F) -> F:
    """It is neither compiled nor watched for races. An error in it ends the run, with why."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise Unreadable(
                    "it captures its step in a CUDA graph, whose replays cannot be watched: "
                    "turn the graph off"
                )
            with races.unwatched():
                return function(*args, **kwargs)
        except Unreadable as error:
            reason = str(error)
        except Exception as error:
            reason = explained(error, "shardcheck cannot read its state")
        refuse(reason)

    return torch._disable_dynamo(call)  # type: ignore[return-value]
