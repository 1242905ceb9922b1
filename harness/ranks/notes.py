"""Facts for the end-of-run summary. Those noted on a rank travel to the parent with its reply."""

from collections import deque

Note = tuple[str, str]

# Bounded, because outside pytest nobody takes them.
_pending: deque[Note] = deque(maxlen=1000)


def add(kind: str, text: str) -> None:
    _pending.append((kind, text))


def take() -> list[Note]:
    return [_pending.popleft() for _ in range(len(_pending))]
