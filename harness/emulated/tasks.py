"""Runs collectives in the background, in their streams' order, and has the host wait for them.

native/tasks.h makes each task, and says which earlier ones it must wait for. A host that has
waited for a moment tells its peers through the store, and looks there for a deadlock.
"""

import atexit
import contextlib
import enum
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from harness.emulated import deadlocks, races
from harness.emulated.deadlocks import Meeting, Pending, Waiting
from harness.emulated.library import caller, native, ops
from harness.emulated.tracing import untraced

POLL_SECONDS = 0.1
# After this long a host runs ahead even if its peers have said nothing: they may be waiting for
# it somewhere else, as in a gloo barrier.
SILENT_SECONDS = 5
# CUDA's queue of launches is about as long, and holds the host up when it is full.
MOST_QUEUED = 1024
_KEY = "shardcheck/waiting"


class Patience(enum.IntEnum):
    """As in native/tasks.h."""

    TO_THE_END = 0  # a GPU's host waits here too
    OF_A_CALL = 1  # it does not, but waiting lets an error show at its call
    OF_A_KERNEL = 2  # likewise, but not for a task that the host has already run ahead of
    NONE = 3


class Mismatch(Exception):
    """The ranks' calls do not fit each other. They can go on to use the group."""


@dataclass(eq=False)
class Task:
    id: int
    after: set[int]
    run: Callable[[], object]
    call: str  # in words
    meeting: Meeting | None = None
    abort: Callable[[], None] = lambda: None  # makes `run` raise
    is_overtaken: bool = False


#: For each group, how many calls this rank has issued on each of its channels.
issued_by_group: weakref.WeakValueDictionary[str, Counter[str]] = weakref.WeakValueDictionary()
#: Whether a group has lost its connections, as after a deadlock.
has_aborted = False

_changed = threading.Condition()
_unfinished: dict[int, Task] = {}
_failed: dict[int, tuple[str, Exception]] = {}  # until the host has been told
_ready: queue.SimpleQueue[Task] = queue.SimpleQueue()
_idle_workers = 0
_issuing_threads: set[threading.Thread] = set()
_library = torch.library.Library("emulated", "IMPL")


def submit(task: Task) -> None:
    with _changed:
        _issuing_threads.add(_host_thread())
        task.after &= _unfinished.keys()
        task.is_overtaken = any(_unfinished[earlier].is_overtaken for earlier in task.after)
        _unfinished[task.id] = task
        if not task.after:
            _start(task)


def _start(task: Task) -> None:
    """Each gets a thread, as any may wait for ever. They must not hold up the process's exit."""
    global _idle_workers
    if _idle_workers:
        _idle_workers -= 1
    else:
        threading.Thread(target=_work, name="emulated NCCL", daemon=True).start()
    _ready.put(task)


def _work() -> None:
    global _idle_workers
    while True:
        task = _ready.get()
        try:
            with torch.inference_mode():
                task.run()
        except Exception as error:
            with _changed:
                _failed[task.id] = task.call, error.with_traceback(None)
        else:
            native.end_task(task.id)
        # Freeing tensors lets go of the GIL, which a daemon must not do once Python may exit.
        task.run = task.abort = lambda: None
        with _changed:
            del _unfinished[task.id]
            _idle_workers += 1
            for later in _unfinished.values():
                if task.id in later.after:
                    later.after.remove(task.id)
                    if not later.after:
                        _start(later)
            _changed.notify_all()


def wait_for(ids: Sequence[int], patience: int = Patience.TO_THE_END, seconds: float = 0) -> bool:
    """Whether they have ended. It raises if any task has failed, or these can never end."""

    def have_ended() -> bool:
        return _unfinished.keys().isdisjoint(ids)

    with _changed:
        is_overtaken = any(_unfinished[each].is_overtaken for each in ids if each in _unfinished)
        has_room = len(_unfinished) < MOST_QUEUED
    can_run_ahead = patience != Patience.TO_THE_END and has_room
    waits = patience != Patience.NONE and not (
        patience == Patience.OF_A_KERNEL and is_overtaken and can_run_ahead
    )
    start, has_told = time.monotonic(), False
    try:
        while True:
            with _changed:
                _changed.wait_for(lambda: _failed or have_ended(), POLL_SECONDS if waits else 0)
                has_failed, has_ended = bool(_failed), have_ended()
            if has_failed:
                _raise_failure()
            if has_ended or not waits:
                return has_ended
            waited, has_told = time.monotonic() - start, True
            if seconds and waited > seconds:
                late = f"{_calls(ids)} timed out after {seconds:g} s"
                # Programs tell a timeout from other errors by these words of NCCL's watchdog.
                raise dist.DistBackendError(f"caught collective operation timeout: {late}")
            # A wait with a time limit ends by itself, so this host may yet issue anything.
            rank, ranks = _exchange(_own_state(ids, can_run_ahead or bool(seconds)))
            if text := deadlocks.diagnosis(rank, ranks):
                _tell("deadlock", text)
                time.sleep(3 * POLL_SECONDS)  # the store may end with this process
                _give_up(text)
            if can_run_ahead and (
                waited > SILENT_SECONDS or deadlocks.should_run_ahead(rank, ranks)
            ):
                _overtake()
                return False
    finally:
        if has_told and not has_aborted:
            _tell(str(_rank()), "")


def _overtake() -> None:
    with _changed:
        for task in _unfinished.values():
            task.is_overtaken = True


def _calls(ids: Iterable[int]) -> str:
    with _changed:
        return "; ".join(_unfinished[each].call for each in ids if each in _unfinished)


def _host_thread() -> threading.Thread:
    """Autograd's threads, which Python did not start, work while the main one waits."""
    thread = threading.current_thread()
    return threading.main_thread() if isinstance(thread, threading._DummyThread) else thread


def _own_state(ids: Sequence[int], can_run_ahead: bool) -> Waiting:
    with _changed:
        _issuing_threads.difference_update([t for t in _issuing_threads if not t.is_alive()])
        # Another thread could issue what the peers wait for.
        is_alone = {threading.main_thread(), *_issuing_threads} == {_host_thread()}
        pending = [Pending(t.id, [*t.after], t.meeting, t.call) for t in _unfinished.values()]
    issued = {name: count for own in issued_by_group.values() for name, count in [*own.items()]}
    return Waiting(pending, issued, [*ids], can_run_ahead or not is_alone, str(caller()))


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _exchange(own: Waiting) -> tuple[int, dict[int, Waiting]]:
    rank, size = _rank(), dist.get_world_size() if dist.is_initialized() else 1
    _tell(str(rank), own.to_json())
    told = {peer: _told(str(peer)) for peer in range(size) if peer != rank}
    return rank, {peer: Waiting.from_json(text) for peer, text in told.items() if text} | {
        rank: own
    }


def _tell(name: str, text: str) -> None:
    # There is no store before the first group is whole, nor after its server has exited.
    with contextlib.suppress(ValueError, dist.DistError):
        dist.distributed_c10d._get_default_store().set(f"{_KEY}/{name}", text)


def _told(name: str) -> bytes:
    with contextlib.suppress(ValueError, dist.DistError):
        store = dist.distributed_c10d._get_default_store()
        if store.check([f"{_KEY}/{name}"]):
            return bytes(store.get(f"{_KEY}/{name}"))
    return b""


def _take_failures() -> list[tuple[str, Exception]]:
    with _changed:
        failures = dict(_failed)
        _failed.clear()
    for task in failures:
        native.end_task(task)
    return list(failures.values())


def _raise_failure() -> None:
    for call, error in _take_failures():
        if isinstance(error, Mismatch):
            raise dist.DistBackendError(str(error))
        # A peer that finds a deadlock closes its connections.
        _give_up(_told("deadlock").decode() or f"{call} failed: {error}")


def _give_up(text: str) -> None:
    """Ends every task, so that the process can go on or exit, and raises."""
    global has_aborted
    has_aborted = True
    with _changed:
        aborts = {task.abort for task in _unfinished.values()}
    for abort in aborts:
        abort()
    with _changed:
        _changed.wait_for(lambda: not _unfinished, SILENT_SECONDS)
    _take_failures()
    raise dist.DistBackendError(text)


def _run_later(op: str, task_and_earlier: Sequence[int]) -> None:
    task, *earlier = task_and_earlier
    submit(Task(task, set(earlier), partial(ops.run_kernel, task), op))


def finish_all() -> None:
    with _changed:
        ids = list(_unfinished)
    wait_for(ids)


def _finish_at_exit() -> None:
    """An error in an exit handler would leave the exit status at 0."""
    try:
        finish_all()
        races.finish_gpu_work()
    except dist.DistBackendError:
        traceback.print_exc(limit=0)
        sys.stdout.flush()
        os._exit(1)


def _let_autograd_finish() -> None:
    """Python aborts if it exits while an autograd thread still frees a pass's Python objects.

    Each device has such a thread, and it has freed them once it has run another pass. That pass
    must hold none itself, so it does not go through `backward`, which gives it Python's context.
    """
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    with contextlib.suppress(OSError):  # a thread may end meanwhile
        if not any(name.startswith("pt_autograd") for name in names):
            return
    with races.unwatched(), torch.enable_grad():
        for index in range(native.count_devices()):
            one = torch.ones((), device=f"cuda:{index}", requires_grad=True)
            torch.autograd.Variable._execution_engine.run_backward(
                (2 * one,),
                (torch.ones_like(one),),
                keep_graph=False,
                create_graph=False,
                allow_unreachable=True,
                accumulate_grad=True,
            )


def _forget_the_parents() -> None:
    """A forked process has none of the threads."""
    global _changed, _ready, _idle_workers
    _changed, _ready, _idle_workers = threading.Condition(), queue.SimpleQueue(), 0
    _unfinished.clear()


def install() -> None:
    _library.impl("wait_for", untraced(wait_for), "CPU")
    _library.impl("run_later", untraced(_run_later), "CPU")
    atexit.register(_let_autograd_finish)
    atexit.register(_finish_at_exit)
    os.register_at_fork(after_in_child=_forget_the_parents)
