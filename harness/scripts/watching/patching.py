"""Puts a function around a library's, and keeps our own errors out of the user's script."""

import functools
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from harness.emulated import races
from harness.scripts.folder import RunFolder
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
            with races.unwatched():
                return function(*args, **kwargs)
        except Unreadable as error:
            reason = str(error)
        except OSError as error:
            reason = f"its steps cannot be written ({error.strerror}): make room, or set TMPDIR"
        except Exception:
            reason = f"its state cannot be read:\n{traceback.format_exc(limit=-4)}"
        try:
            RunFolder(Path(os.environ[WATCHED])).tell("refusal", reason)
        except OSError:
            raise SystemExit(f"shardcheck: {reason}") from None
        wait_for_the_end()

    return torch._disable_dynamo(call)  # type: ignore[return-value]


def wait_for_the_end() -> NoReturn:
    """The supervisor ends all ranks together. One that left would fail the others."""
    while os.path.exists(os.environ[WATCHED]):
        time.sleep(1)
    os._exit(1)
