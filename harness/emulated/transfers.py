"""Sends and receives with NCCL's manners: a handle may be dropped, or waited for twice."""

import atexit
from collections.abc import Callable

import torch.distributed as dist

_unfinished: list["Transfer"] = []


class Transfer(dist.Work):
    """gloo abandons a transfer whose handle is dropped, and blocks for ever on a second wait."""

    def __init__(self, *steps: Callable[[], object]) -> None:
        super().__init__()
        self._steps = steps
        _unfinished.append(self)

    def wait(self, timeout: object = None) -> bool:
        if self in _unfinished:
            _unfinished.remove(self)
            steps, self._steps = self._steps, ()
            for step in steps:
                step()
        return True

    def is_completed(self) -> bool:
        return self.wait()  # gloo cannot tell without waiting


def unfinished() -> list[Transfer]:
    return list(_unfinished)


@atexit.register
def finish_all() -> None:
    while _unfinished:
        _unfinished[0].wait()
