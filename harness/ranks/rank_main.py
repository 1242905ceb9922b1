"""The life of a rank: start, answer calls, tear down."""

import atexit
import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

from harness import emulated, notes
from harness.emulated import races
from harness.ranks import (
    debugging,
    descendants,
    faults,
    flight_recorder,
    leaks,
    line_coverage,
    preloading,
    rank_state,
    rank_warnings,
    wire,
)
from harness.ranks.config import settings
from harness.ranks.errors import PreloadFailed
from harness.ranks.loopback import stores_on_loopback
from harness.ranks.process_group import launch
from harness.ranks.source_modules import Preload
from harness.ranks.wire import Call, Context, Reply, Start

DUMP_SIGNAL = signal.SIGUSR2
#: Whether this process is a rank.
on_a_rank = False

_libc = ctypes.CDLL(None)


def main(channel_fd: int, stdout: int, stderr: int, dumps: int, imports: Preload) -> NoReturn:
    global on_a_rank
    on_a_rank = True
    _redirect_output(stdout, stderr)
    os.set_inheritable(channel_fd, False)
    os.set_inheritable(dumps, False)
    faulthandler.enable(dumps)
    faulthandler.register(DUMP_SIGNAL, dumps)
    flight_recorder.answer_requests(dumps)
    descendants.adopt_orphans()
    atexit._clear()  # the server's handlers would delete files that other ranks still use

    channel = socket.socket(fileno=channel_fd)
    pid = os.getpid()
    warned: list[rank_warnings.RankWarning] = []

    def answer(reply: Reply) -> None:
        _flush()
        if os.getpid() != pid:  # a fork that returned from the call must not speak for the rank
            os._exit(0)
        reply.notes, reply.warnings, warned[:] = notes.take(), list(warned), []
        wire.send(channel, reply)
        if reply.fault:
            # Closing its sockets at once frees the peers that wait for it in a collective.
            os._exit(1)

    try:
        start = wire.receive(channel)
        rank = _BareRank(start, imports) if start.is_bare else _Rank(start, imports)
        answer(Reply())
        while isinstance(message := wire.receive(channel), Call):
            # Other launchers' processes only print their warnings, whatever pytest's filters say.
            with nullcontext() if start.is_bare else rank_warnings.recorded(warned):
                reply = rank.run(message)
            answer(reply)
        rank.tear_down()
        answer(Reply())
    except PreloadFailed as error:
        answer(Reply(fault=faults.fault("preload", str(error))))
    except BaseException as error:
        answer(Reply(fault=faults.from_exception(error)))
    os._exit(0)


class _Rank:
    def __init__(self, start: Start, imports: Preload) -> None:
        self._start = start
        self._variables = start.variables
        rank_state.inherit(start.context, self._variables)
        preloading.import_all(imports)
        import torch

        torch.set_num_threads(1)
        if (start.backend or settings.backend) in ("gloo", "emulated"):
            _stop_threads_preempting()
        self._dist_env = None
        if start.backend:
            self._dist_env = launch(start.rank, start.world_size, start.port, backend=start.backend)
        self._world = torch.distributed.group.WORLD
        self._flags = rank_state.TorchFlags()
        self._first_footprint: leaks.Footprint | None = None

    def run(self, call: Call) -> Reply:
        import torch

        self._inherit(call.context)
        earlier = self._operations()
        races.start_afresh()
        with line_coverage.measured(call.context.coverage), races.collected() as found:
            function, args, kwargs = call.work.open()
            self._seed()  # after the imports above, which run once and may draw numbers
            with debugging.debugger(self._start.rank, call.context.parent), stores_on_loopback():
                value = function(self._dist_env or self._start.rank, *args, **kwargs)
            if torch.cuda.is_initialized():
                # A kernel's error or hang belongs to this call, not the next.
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # an idle rank holds no lease

        if torch.distributed.is_initialized():
            notes.add("backend", str(torch.distributed.get_backend()))
        try:
            pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            problem = f"returned a {type(value).__name__} that cannot be pickled: {error}"
            return Reply(fault=faults.fault("unpicklable", problem))
        if strays := self._stray_processes():
            problem = "left a process running, which was killed: " + "; ".join(strays)
            return Reply(fault=faults.fault("misbehaved", problem))
        reusable = self._reset()
        count = self._operations()
        operations = None if count is None or earlier is None else count - earlier
        return Reply(pickled, reusable=reusable, races=found, operations=operations)

    def _inherit(self, context: Context) -> None:
        rank_state.inherit(context, self._variables)

    def _seed(self) -> None:
        """Seeds differ by rank, so that a missing broadcast shows."""
        rank_state.seed_generators(self._start.rank)

    def _stray_processes(self) -> list[str]:
        return leaks.stray_processes()

    def _operations(self) -> int | None:
        """On NCCL, a collective that nobody joins hangs the call at its end."""
        import torch.distributed as dist

        if self._start.backend != "gloo" or dist.group.WORLD is not self._world:
            return None
        world: Any = self._world
        return int(world._get_sequence_number_for_group())

    def tear_down(self) -> None:
        """Do what a normal exit would, without the second that unloading torch takes."""
        import torch.distributed as dist

        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _reset(self) -> bool:
        """Get ready for another call, and say whether that worked."""
        import torch.distributed as dist

        if self._dist_env is None:
            return False
        try:
            self._flags.restore()
        except RuntimeError:  # torch will not read its old TF32 switches once the new were set
            return False
        if emulated.has_aborted_a_group():
            return False
        footprint = leaks.Footprint.measure()
        # The first call pays for imports and caches, which are not a leak.
        self._first_footprint = self._first_footprint or footprint
        return dist.group.WORLD is self._world and not footprint.outgrew(self._first_footprint)


class _BareRank(_Rank):
    """As a process of another launcher: its state carries over from one call to the next."""

    _is_seeded = False

    def _inherit(self, context: Context) -> None:
        pass

    def _seed(self) -> None:
        if not self._is_seeded:
            rank_state.seed_as_a_new_process(self._start.rank)
            self._is_seeded = True

    def _stray_processes(self) -> list[str]:
        return []  # they end with the rank

    def _reset(self) -> bool:
        return not emulated.has_aborted_a_group()


def _redirect_output(stdout: int, stderr: int) -> None:
    for pipe, fd, stream in ((stdout, 1, sys.__stdout__), (stderr, 2, sys.__stderr__)):
        if stream:
            # By line, so that what was printed before a crash or a hang is seen.
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
        os.dup2(pipe, fd)
        os.close(pipe)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the call closed or replaced it
            stream.flush()
    _libc.fflush(None)


def _stop_threads_preempting() -> None:
    """gloo's socket thread spins on a lock when it preempts the thread that holds it."""
    with suppress(AttributeError, OSError):  # a matter of speed only, and of Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
