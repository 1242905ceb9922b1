"""A reproducer's exit status: 1 for the bug, 0 without it, and 125 if it cannot tell.

Import this before any library, so that a failed import gives 125 too.
"""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn


def _cannot_tell(*error: Any) -> NoReturn:
    traceback.print_exception(*error)
    print("verdict: cannot tell")
    sys.exit(125)


# Python would exit with 1, which is the status of the bug.
vars(sys).update(excepthook=_cannot_tell)


def conclude(has_bug: bool) -> NoReturn:
    print("verdict: bug" if has_bug else "verdict: no bug")
    sys.exit(1 if has_bug else 0)


def raises(action: Callable[[], object], pattern: str, inside: str = "") -> bool:
    """Whether "Type: message" has the pattern, in a call of `inside`. Other errors are let out."""
    try:
        action()
    except BaseException as error:  # torch's CheckpointException is no Exception
        text = f"{type(error).__name__}: {error}"
        calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if not re.search(pattern, text) or (inside and inside not in calls):
            raise
        print(f"expected no error, got {' '.join(text.split())[:300]}")
        return True
    print("expected no error, got none")
    return False
