"""Gives gloo's point-to-point handles the manners of NCCL's, which stand for work on a stream.

NCCL finishes a transfer whose handle was dropped, and a handle may be waited for twice. gloo
abandons the first, and blocks for ever on the second.
"""

from typing import Any

import torch.distributed as dist

from harness.engines.standins import stand_in

_unfinished: list["_Handle"] = []


class _Handle:
    def __init__(self, work: Any) -> None:
        self._work = work
        _unfinished.append(self)

    def wait(self) -> bool:
        if self._work is not None:
            self._work.wait()
            self._work = None
            _unfinished.remove(self)
        return True


def finish_all() -> None:
    """Waits for the transfers that nobody waited for, and lets go of their buffers."""
    while _unfinished:
        _unfinished[0].wait()


@stand_in("NCCL's point-to-point handles")
def install() -> None:
    start = dist.batch_isend_irecv

    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[Any]:
        return [_Handle(work) for work in start(p2p_op_list)]

    dist.batch_isend_irecv = batch_isend_irecv
