"""Puts a function around a library's, and keeps our own errors out of the user's script."""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from harness.emulated import races
from harness.scripts.failures import explained
from harness.scripts.folder import DRY_RUN, RunFolder
from harness.startup.imports import WATCHED

F = TypeVar("F", bound=Callable[..., Any])


class Unreadable(Exception):
    """Says what the script does that cannot be judged."""


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets the original first, and then its arguments."""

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
        try:
            RunFolder(Path(os.environ[WATCHED])).tell("refusal", reason)
        except OSError:
            raise SystemExit(f"shardcheck: {reason}") from None
        wait_for_the_end()

    return torch._disable_dynamo(call)  # type: ignore[return-value]


def wait_for_the_end() -> NoReturn:
    """The supervisor ends all ranks together. One that left would fail the others."""
    folder = RunFolder(Path(os.environ[WATCHED]))
    while not folder.told(DRY_RUN):
        time.sleep(0.05)
    for worker in multiprocessing.active_children():  # which would hold a pipe open
        worker.kill()
    os._exit(0)  # as if the launch had ended well, so that whatever follows it begins
