"""Passes on what a rank prints, each line labelled."""

import sys
from typing import Literal

from harness.ranks.nodes import nodes

KEPT_CHARACTERS = 2**16


class LabelledOutput:
    def __init__(self, rank: int, stream: Literal["stdout", "stderr"]) -> None:
        self._label = f"[rank {rank}] "
        self._stream = stream
        self._unfinished_line = b""
        self._kept = ""

    def take_kept(self) -> str:
        """The end of what was printed since the last call, for the first node to show."""
        kept, self._kept = self._kept, ""
        return kept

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
        if nodes.index > 0:
            self._kept = (self._kept + text + "\n")[-KEPT_CHARACTERS:]
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
