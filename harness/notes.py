"""Facts for the summary or the results. Those noted on a rank travel with its reply."""

from collections import deque
from collections.abc import Callable

Note = tuple[str, str]

# Bounded, because outside pytest nobody takes them.
_pending: deque[Note] = deque(maxlen=1000)
#: By kind, what takes a note at once, in place of the summary.
takers: dict[str, Callable[[str], None]] = {}


def add(kind: str, text: str) -> None:
    if kind in takers:
        takers[kind](text)
    else:
        _pending.append((kind, text))


def take() -> list[Note]:
    return [_pending.popleft() for _ in range(len(_pending))]
