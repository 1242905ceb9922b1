"""Starts a reproducer's ranks, and hears from each whether it saw the bug."""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 300
# For the peers of a rank that has failed, which may be about to see the bug.
GRACE_SECONDS = 3
HUNG_AFTER_SECONDS = 10

_to_parent: list[Any] = []


def on_ranks(function: Callable[..., bool], world_size: int, *arguments: Any) -> bool:
    """Whether `function(rank, world_size, shared_folder, *arguments)` is true on any rank."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # Forking saves each rank its imports, but CUDA does not survive it.
    has_cuda = hasattr(torch._C, "_cuda_isInBadFork") and torch.cuda.is_available()
    context: Any = multiprocessing.get_context("spawn" if has_cuda else "fork")
    ranks = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe(duplex=False)
                own = (theirs, function, rank, world_size, Path(folder), *arguments)
                (process := context.Process(target=_serve, args=own)).start()
                ranks[ours] = process
                theirs.close()
            return _any_saw_it(list(ranks))
        finally:
            for process in ranks.values():
                process.kill()
                process.join()


def _any_saw_it(pipes: list[Any]) -> bool:
    deadline, failures = time.monotonic() + TIMEOUT_SECONDS, []
    while pipes and (ready := wait(pipes, deadline - time.monotonic())):
        pipe: Any = ready[0]
        pipes.remove(pipe)
        try:
            answer = pipe.recv()
        except EOFError:
            answer = "it died"
        if answer is True:
            return True
        if answer:
            failures.append(answer)
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if failures or pipes:
        raise RuntimeError(f"a rank failed: {failures[0] if failures else 'it timed out'}")
    return False


def _serve(pipe: Any, function: Any, rank: int, size: int, folder: Path, *arguments: Any) -> None:
    _to_parent.append(pipe)
    tempfile.tempdir = str(folder)  # a rank that is killed clears nothing away
    try:
        answer: bool | str = bool(function(rank, size, folder, *arguments))
    except BaseException:
        answer = traceback.format_exc()
    _answer(answer)


def _answer(answer: bool | str) -> NoReturn:
    sys.stdout.flush()
    _to_parent[0].send(answer)
    # A rank that left would turn the wait of its peers into an error.
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(0)


def end_with_bug() -> NoReturn:
    """For a rank that cannot return."""
    _answer(True)


def join_group(backend: str, rank: int, world_size: int, folder: Path) -> None:
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world_size)


def hangs(action: Callable[[], object], inside: str) -> bool:
    """Ends with the bug if this rank stays in the function `inside`. A hang elsewhere times out."""
    rank, acting_thread, finished = dist.get_rank(), threading.get_ident(), threading.Event()

    def watch() -> None:
        seconds_inside = 0
        while not finished.wait(1):
            stack = traceback.extract_stack(sys._current_frames()[acting_thread])
            seconds_inside = seconds_inside + 1 if any(f.name == inside for f in stack) else 0
            if seconds_inside == HUNG_AFTER_SECONDS:
                print(f"rank {rank}: expected to finish, got {seconds_inside} s in {inside}")
                end_with_bug()

    everyone = dist.new_group(backend="gloo")
    dist.barrier(everyone)  # a peer that is still starting is no hang
    threading.Thread(target=watch, daemon=True).start()
    action()
    dist.barrier(everyone)  # a rank that returned might destroy the groups that its peers wait in
    finished.set()
    print(f"rank {rank}: expected to finish, and did")
    return False
