"""Passes on what a rank prints, each line labelled. Of too much, the head and the tail."""

import sys
from typing import Literal

from harness.masking import masked
from harness.ranks.config import settings
from harness.ranks.nodes import nodes

#: In place of a larger `settings.output_limit`, for output that travels to the first node.
_LIMIT_ON_OTHER_NODES = 2**17


class LabelledOutput:
    def __init__(self, rank: int, stream: Literal["stdout", "stderr"]) -> None:
        self._label = f"[rank {rank}] "
        self._stream = stream
        self._unfinished_line = b""
        self._kept = ""
        self._printed = 0
        self._tail = bytearray()

    def take_kept(self) -> str:
        """What was printed since the last call, for the first node to show."""
        kept, self._kept = self._kept, ""
        return kept

    def feed(self, chunk: bytes) -> None:
        """The head is passed on at once, and the tail at `flush`."""
        room = max(_half_the_limit() - self._printed, 0)
        self._printed += len(chunk)
        self._pass_on(chunk[:room])
        self._tail += chunk[room:]
        del self._tail[: max(len(self._tail) - _half_the_limit(), 0)]

    def flush(self) -> None:
        """Ends a call's output."""
        if (left_out := self._printed - 2 * _half_the_limit()) > 0:
            self._end_line()
            self._write(f"... {left_out:,} bytes of {self._stream} are left out ...".encode())
        self._pass_on(self._tail)
        self._end_line()
        self._printed, self._tail = 0, bytearray()

    def _pass_on(self, chunk: bytes | bytearray) -> None:
        if chunk:
            lines, newline, rest = (self._unfinished_line + chunk).rpartition(b"\n")
            self._unfinished_line = rest
            if newline:
                self._write(lines)

    def _end_line(self) -> None:
        if self._unfinished_line:
            self._pass_on(b"\n")

    def _write(self, lines: bytes) -> None:
        # Looked up each time, because pytest's capture swaps the streams.
        stream = getattr(sys, self._stream)
        text = masked(lines.decode(errors="replace"))
        text = self._label + text.replace("\n", "\n" + self._label)
        if nodes.index > 0:
            self._kept += text + "\n"
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


def _half_the_limit() -> int:
    limit = settings.output_limit
    return (min(limit, _LIMIT_ON_OTHER_NODES) if nodes.index > 0 else limit) // 2
