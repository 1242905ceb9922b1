"""Brings the warnings of a call back to pytest, where its filters and its summary see them."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class RankWarning(NamedTuple):
    message: str
    lineage: tuple[tuple[str, str], ...]  # the module and name of its class, then of the bases
    file: str
    line: int


@contextmanager
def recorded(into: list[RankWarning]) -> Iterator[None]:
    """Each is printed too, which is all that is left of it after a crash or a hang."""

    def record(message: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        lineage = tuple((base.__module__, base.__name__) for base in category.__mro__)
        into.append(RankWarning(str(message), lineage, file, line))
        print(warnings.formatwarning(message, category, file, line), end="", file=sys.stderr)

    with warnings.catch_warnings():
        if "pytest" in sys.modules:
            warnings.simplefilter("default", DeprecationWarning)
            warnings.showwarning = record  # type: ignore[assignment]
        yield


def warn_again(by_rank: Iterable[tuple[int, list[RankWarning]]]) -> None:
    """The ranks are named last, because filters match the start of a message."""
    ranks_of: dict[RankWarning, dict[int, None]] = defaultdict(dict)
    for rank, own in by_rank:
        for warning in own:
            ranks_of[warning][rank] = None
    for warning, ranks in ranks_of.items():
        labels = " ".join(f"[rank {rank}]" for rank in ranks)
        text = f"{warning.message} {labels}"
        warnings.warn_explicit(text, _category(warning), warning.file, warning.line)


def _category(warning: RankWarning) -> type[Warning]:
    """The nearest class that this process has imported, and that takes just a message."""
    for module, name in warning.lineage:
        known = getattr(sys.modules.get(module), name, None)
        if isinstance(known, type) and issubclass(known, Warning) and _takes_a_message(known):
            return known
    return UserWarning


def _takes_a_message(category: type[Warning]) -> bool:
    try:
        return str(category("message")) == "message"
    except Exception:
        return False
