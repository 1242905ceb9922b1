"""Writes a file whole or not at all."""

import contextlib
import uuid
from pathlib import Path

from harness.case import UsageError


class NotWritten(UsageError):
    """As on a full disk. What the file held before is still there."""


def write_whole(file: Path, text: str) -> None:
    try:
        if file.exists() and not file.is_file():  # as /dev/stdout, which must not be replaced
            file.write_text(text, encoding="utf-8")
        else:
            _replace(file.resolve(), text)
    except OSError as error:
        raise NotWritten(f"{file} cannot be written: {error.strerror}") from None


def _replace(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(file)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
