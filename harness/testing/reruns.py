"""Retries for a known, passing kind of failure. Every retry is reported."""

import functools
import itertools
import re
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar
from unittest import SkipTest

from harness import notes
from harness.ranks import NotEnoughDevices
from harness.ranks.diagnosis import rank_faults

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


def rerun_on_exception(
    exception_type: type[BaseException] | tuple[type[BaseException], ...] = Exception,
    pattern: str | None = None,
    max_try: int | None = 5,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Call again after an ``exception_type`` with a line that begins with a match of ``pattern``.

    ``max_try`` counts all attempts, and None sets no limit. The last error is raised as it is.
    """
    if max_try is not None and (not isinstance(max_try, int) or max_try < 1):
        raise ValueError(f"max_try must be a positive integer or None, not {max_try!r}")
    expected = re.compile(pattern or "")

    def decorate(func: Callable[P, T]) -> Callable[P, T]:
        name = getattr(func, "__name__", repr(func))

        @functools.wraps(func)
        def with_reruns(*args: P.args, **kwargs: P.kwargs) -> T:
            attempts = itertools.count(1)
            while True:
                attempt = next(attempts)
                try:
                    return func(*args, **kwargs)
                except (SkipTest, NotEnoughDevices):
                    raise
                except exception_type as error:
                    line = _matching_line(error, expected)
                    if line is None or attempt == max_try:
                        raise
                    retry = f"{name} after {type(error).__name__}: {line[:200]}"
                print(f"attempt {attempt} failed; retrying {retry}", file=sys.stderr)
                notes.add("retry", retry)

        return with_reruns

    return decorate


def rerun_if_address_is_in_use() -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Retry when a port was taken. That cannot happen to the one that ``spawn`` gives."""
    # Indented lines are a traceback's quotes of the source, not what went wrong.
    return rerun_on_exception(pattern=r"(?i)(?!\s).*(address already in use|EADDRINUSE)")


def _matching_line(error: BaseException, expected: re.Pattern[str]) -> str | None:
    """If several ranks failed, each must match: a retry would hide the one that does not."""
    causes = [fault.text for fault in rank_faults(error)] or [str(error)]
    lines = [next(filter(expected.match, cause.split("\n")), None) for cause in causes]
    return None if None in lines else lines[0]
