"""Streams and events for a CPU, on which all work is already in order."""

from typing import Any


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class InOrderStream:
    """A stream or an event with nothing to wait for."""

    wait_stream = wait_event = record_event = record = wait = synchronize = do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass
