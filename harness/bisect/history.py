"""What a bisection runs over."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

# True for a bad version, False for a good one, and None for one that cannot be judged.
IsBad = Callable[[str], bool | None]


class Unusable(Exception):
    """A version that cannot be put before the ranks."""


class Invocation(NamedTuple):
    """How to run the check on one version."""

    python_path: list[Path]
    words: list[str]  # the arguments of `shardcheck`
    note: str = ""  # to follow the verdict on its line
    folder: Path | None = None  # to run in, if not the current one


class History(Protocol):
    good: str
    bad: str

    def describe(self, version: str) -> str: ...

    def set_up(self, version: str, words: list[str]) -> Invocation: ...

    def mismatch(self, version: str, imported: dict[str, str]) -> str | None:
        """Why the libraries that the ranks imported are not this version, if they are not."""

    def search(self, is_bad: IsBad, say: Callable[[str], None]) -> list[str]:
        """The first bad version; or several, where those before the last cannot be judged."""
