"""One pytest run or one `shardcheck check` or `compare`, as each of its results names it."""

import secrets
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import NamedTuple


class Arrays(NamedTuple):
    tier: str
    ids: frozenset[str]  # of its cases, before any were deselected


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str = ""  # sorts by its start. An unnamed run comes first.
    backend: str = ""  # empty if it could not be told
    shard: str = ""  # as in 1/4
    # By `check`, its model and config, with files' full paths. By `compare`, its folder.
    checked: tuple[str, ...] = ()
    arrays: Arrays | None = field(default=None, compare=False, repr=False)  # in a file of their own

    def succeeds(self, other: "Run") -> bool:
        """Whether this one, in the same folder and row, was to do the other's work anew."""
        if self.checked or other.checked or self.id <= other.id:
            return False
        if self.backend and other.backend and self.backend != other.backend:
            return False
        (part, _, parts), (other_part, _, other_parts) = (
            run.shard.partition("/") for run in (self, other)
        )
        return part == other_part or parts != other_parts


def new_run_id() -> str:
    return f"run-{datetime.now(timezone.utc):%Y-%m-%dT%H-%M-%S.%f}-{secrets.token_hex(2)}"
