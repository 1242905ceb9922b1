"""Passes on what a rank prints, each line labelled."""

import sys
from typing import Literal


class LabelledOutput:
    def __init__(self, rank: int, stream: Literal["stdout", "stderr"]) -> None:
        self._label = f"[rank {rank}] "
        self._stream = stream
        self._unfinished_line = b""

    def feed(self, chunk: bytes) -> None:
        lines, newline, self._unfinished_line = (self._unfinished_line + chunk).rpartition(b"\n")
        if newline:
            self._write(lines)

    def flush(self) -> None:
        if self._unfinished_line:
            self.feed(b"\n")

    def _write(self, lines: bytes) -> None:
        # Looked up each time, because pytest's capture swaps the streams.
        stream = getattr(sys, self._stream)
        text = self._label + lines.decode(errors="replace").replace("\n", "\n" + self._label)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
