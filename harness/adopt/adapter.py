"""What each kind of test class must supply, and the call that takes its launcher's place."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import pytest

from harness import notes, ranks
from pytest_shardcheck.asking import runs_tests

__tracebackhide__ = True

T = TypeVar("T")


class EarlyStart(NamedTuple):
    """When pytest begins to import the one module, the fork server begins with the libraries."""

    at_import_of: str
    libraries: tuple[str, ...]


class Adapter:
    """Its module is loaded in every run that uses shardcheck, so it imports no library."""

    early_start: EarlyStart | None = None

    def recognizes(self, item: pytest.Function) -> bool:
        raise NotImplementedError

    def install(self, item: pytest.Function, patches: pytest.MonkeyPatch) -> None:
        """Patches the launcher of this test. It is called for each test, so it may be done."""
        raise NotImplementedError

    def libraries(self, item: pytest.Function) -> tuple[str, ...]:
        """The modules that ranks import once for all test files."""
        return ()

    def world_sizes(self, item: pytest.Function) -> list[int]:
        """As far as they are known before the test runs."""
        return []

    def timeout(self, item: pytest.Function) -> float | None:
        """The seconds that its own launcher gives it."""
        return None


def run_on_ranks(
    function: Callable[..., T],
    *arguments: Any,
    world_size: int,
    libraries: tuple[str, ...],
    test_class: type,
    pool: str | None = None,
) -> list[T]:
    """Calls `function(rank, port, *arguments)` on ranks that have imported the class's file."""
    note_backend()
    preload = (*libraries, ranks.source_of(test_class.__module__))
    return ranks.run_on_bare_ranks(
        function, *arguments, world_size=world_size, preload=preload, pool=pool
    )


def note_backend() -> None:
    """The ranks cannot say it, since such tests destroy their process group themselves."""
    notes.add("backend", "gloo" if ranks.resolve_backend() == "gloo" else "nccl")


def start_imports(config: pytest.Config, libraries: tuple[str, ...]) -> None:
    """The fork server then imports them while pytest imports the tests."""
    if runs_tests(config):
        with suppress(ranks.BackendUnavailable):  # the end of the collection reports it
            ranks.prestart(libraries)


def defining_class(test_class: type | None, method: str) -> Any:
    """The base that introduces this method, or None."""
    bases = reversed(getattr(test_class, "__mro__", ()))
    return next((base for base in bases if method in vars(base)), None)
