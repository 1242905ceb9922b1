"""Says on standard error how far a comparison has come."""

import sys
import time

SECONDS_BETWEEN_LINES = 5


class Progress:
    """A terminal gets one line that changes. A log gets a new one now and then."""

    def __init__(self) -> None:
        self._title = self._stage = ""
        self._shown_at = 0.0
        self._is_terminal = sys.stderr.isatty()

    def show(self, title: str, stage: str) -> None:
        is_due = self._is_terminal or time.monotonic() > self._shown_at + SECONDS_BETWEEN_LINES
        if title != self._title or (stage != self._stage and is_due):
            self._title, self._stage = title, stage
            self._shown_at = time.monotonic()
            line = f"{title}: {stage}"
            sys.stderr.write(f"\r{line}\x1b[K" if self._is_terminal else f"{line}\n")
            sys.stderr.flush()

    def end_line(self) -> None:
        if self._is_terminal:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
