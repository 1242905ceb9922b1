"""Megatron's checkpoint writer starts a server process on each rank, and never stops it.

That process imports torch, to hold one queue. In a blocking save both of its ends are the rank's.
"""

import queue

from harness.engines.standins import stand_in


@stand_in("the checkpoint writer's queue server, by a queue in the rank", on=["emulated", "nccl"])
def install() -> None:
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()
