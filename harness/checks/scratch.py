"""A folder that all ranks of a case can reach."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.case import Case
from harness.ranks import NotEnoughDevices
from harness.ranks.nodes import nodes


@contextlib.contextmanager
def scratch_folder(case: Case) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardcheck-") as own:
        first = Path(nodes.gather(own)[0])
        if case.check == "checkpoint" and not all(nodes.gather(first.is_dir())):
            raise NotEnoughDevices("checkpoints need a folder that all nodes share: set TMPDIR")
        yield first
        nodes.gather(None)  # no node reads it any more
