"""Files to which a command's processes add lines at once, since any of them may yet be killed.

An environment variable names the file, so the processes that they start add to it too.
"""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def opened(variable: str) -> Iterator[Path]:
    """A new log, for this process and its children. The first line makes the file."""
    path = Path(tempfile.gettempdir(), f"shardcheck-log-{secrets.token_hex(16)}")
    outer = os.environ.get(variable)
    os.environ[variable] = str(path)
    try:
        yield path
    finally:
        os.environ.pop(variable, None)
        if outer:
            os.environ[variable] = outer
        path.unlink(missing_ok=True)


def append(variable: str, line: str) -> bool:
    """Whether there was a log to take the line."""
    path = os.environ.get(variable)
    if not path:
        return False
    with open(path, "a", encoding="utf-8", opener=_privately) as file:
        file.write(line + "\n")
    return True


def lines(path: Path) -> list[str]:
    return path.read_text("utf-8").splitlines() if path.exists() else []


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
