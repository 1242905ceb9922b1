"""The parent's handle on one forkserver."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress

from harness.ranks import server, wire
from harness.ranks.devices import device_variables
from harness.ranks.errors import PreloadFailed, RankDied
from harness.ranks.rank_state import current_context
from harness.ranks.source_modules import Preload

#: Generous, since a cold import of an engine on a network disk takes minutes.
START_TIMEOUT = 600.0
SERVER_VARIABLES = {
    # Thread pools take their size at import.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Lets an import call torch.cuda.is_available() without spoiling later forks.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Beside triton, importing torch 2.5.1's compiler would start a thread and worker processes.
    "TORCH_WARM_POOL": "0",
}


class Forkserver:
    """Starts at once and imports in the background; the first ``fork`` waits for that."""

    def __init__(self, preload: Preload, backend: str) -> None:
        self.backend = backend
        self._variables = SERVER_VARIABLES | device_variables(backend)
        self.stages = self._stages_for(preload)
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        self._ready = False
        self._failure = ""
        self._lock = threading.Lock()
        with theirs:
            self._start(theirs.fileno())

    @property
    def lost(self) -> bool:
        """It served and then died. One whose imports failed is kept, to repeat its error."""
        return self._ready and self._has_news_within(0)

    def fork(self, fds: Sequence[int]) -> None:
        self.wait_until_ready()
        self.request(server.RANK, fds)

    def wait_until_ready(self) -> None:
        with self._lock:
            if not self._ready and not self._failure:
                self._failure = self._wait_for_imports()
                self._ready = not self._failure
        if self._failure:
            raise PreloadFailed(self._failure)

    def request(self, kind: bytes, fds: Sequence[int]) -> None:
        try:
            socket.send_fds(self._control, [kind], fds)
        except OSError as error:
            raise RankDied(f"the forkserver is gone:\n{self._output()}") from error

    def close(self) -> None:
        if self._ready:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
            self._has_news_within(5)
        self._control.close()
        self._kill()
        self._log.close()

    def _stages_for(self, preload: Preload) -> list[Preload]:
        common: Preload = ("torch", "torch._dynamo")  # every optimizer imports the second
        if "pytest" in sys.modules:
            common += ("pytest",)
        return [common, preload] if preload else [common]

    def _start(self, control_fd: int) -> None:
        plan = server.plan_variable(control_fd, os.getpid(), self.stages, early=len(self.stages))
        # In a session of its own, Ctrl-C reaches only the parent, which then cleans up.
        self._process = subprocess.Popen(
            server.COMMAND,
            env={**os.environ, **self._variables, **plan},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[control_fd],
            start_new_session=True,
        )

    def _kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _has_news_within(self, seconds: float) -> bool:
        """A server that is ready sends nothing more, so whatever can be read is the end."""
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def _wait_for_imports(self) -> str:
        problem = f"did not finish its imports in {START_TIMEOUT:g} s"
        if self._has_news_within(START_TIMEOUT):
            with suppress(EOFError):
                return str(wire.receive(self._control))
            problem = "died during its imports"
        self._kill()
        return f"the forkserver {problem}:\n{self._output()}"

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read()[-8000:].decode(errors="replace")


class Branch(Forkserver):
    """A fork of another server, which has only the `further` modules left to import."""

    def __init__(self, origin: Forkserver, further: Preload) -> None:
        self._origin = origin
        super().__init__(further, origin.backend)

    @property
    def lost(self) -> bool:
        return super().lost or self._origin.lost  # which takes it along, even during its imports

    def wait_until_ready(self) -> None:
        self._origin.wait_until_ready()  # or its failed import would read as a bare death
        super().wait_until_ready()

    def _stages_for(self, preload: Preload) -> list[Preload]:
        return [*self._origin.stages, preload]

    def _start(self, control_fd: int) -> None:
        self._lifeline, theirs = socket.socketpair()
        with theirs, suppress(RankDied):  # then the first fork says why the origin is gone
            self._origin.request(server.BRANCH, [theirs.fileno(), control_fd, self._log.fileno()])
            wire.send(self._control, (current_context(), self._variables, self.stages))

    def _kill(self) -> None:
        with self._lifeline, suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)  # a fork of this process may hold it too
