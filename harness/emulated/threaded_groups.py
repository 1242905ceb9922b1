"""Keeps the process group of torch's multi-threaded tests out of the race reports.

Its ranks are threads, and the first copies the tensors of all on its own stream, without a wait
for theirs. That is a race in every test whose ranks use side streams, as FSDP's do. It tells
nothing about the code under test, whose other accesses are still watched.
"""

from typing import Any

from harness.emulated import races


def install(module: Any) -> None:
    module.Collective.join = races.unwatched()(module.Collective.join)
