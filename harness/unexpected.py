"""Words an exception that shardcheck did not expect, in place of a traceback. Imports no torch."""

import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent


def described(error: BaseException) -> str:
    """Its type and text, and the last place on its way that is in our code, if any is."""
    text = str(error).strip()
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(_PACKAGE):
            return f"{summary} (at {file.relative_to(_PACKAGE.parent)}:{frame.lineno})"
    return summary
