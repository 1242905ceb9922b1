"""The parent's handle on one forkserver."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress

from harness.ranks import server
from harness.ranks.errors import PreloadFailed, RankDied
from harness.ranks.wire import Channel

#: Generous, since a cold import of an engine on a network disk takes minutes.
START_TIMEOUT = 600.0
_SERVER_VARIABLES = {
    # Thread pools take their size at import.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Lets an import call torch.cuda.is_available() without spoiling later forks.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Forkserver:
    """Starts at once and imports in the background; the first ``fork`` waits for that."""

    def __init__(self, preload: Sequence[str]) -> None:
        common = ["torch", "torch._dynamo"]  # every optimizer imports the second
        if "pytest" in sys.modules:
            common.append("pytest")
        stages = [common, list(preload)] if preload else [common]
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        self._ready = False
        self._failure = ""
        self._lock = threading.Lock()
        plan = server.plan_variable(theirs.fileno(), os.getpid(), stages, early=len(stages))
        with theirs:
            # In a session of its own, Ctrl-C reaches only the parent, which then cleans up.
            self._process = subprocess.Popen(
                server.COMMAND,
                env={**os.environ, **_SERVER_VARIABLES, **plan},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def lost(self) -> bool:
        """It served and then died. One whose imports failed is kept, to repeat its error."""
        return self._ready and self._process.poll() is not None

    def fork(self, fds: Sequence[int]) -> None:
        with self._lock:
            if not self._ready and not self._failure:
                self._failure = self._wait_for_imports()
                self._ready = not self._failure
            if self._failure:
                raise PreloadFailed(self._failure)
            try:
                socket.send_fds(self._control, [b"f"], fds)
            except OSError as error:
                raise RankDied(f"the forkserver is gone:\n{self._output()}") from error

    def close(self) -> None:
        self._control.close()
        if self._ready:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        self._kill()
        self._log.close()

    def _wait_for_imports(self) -> str:
        self._control.settimeout(START_TIMEOUT)
        try:
            return str(Channel(self._control).receive())
        except TimeoutError:
            problem = f"did not finish its imports in {START_TIMEOUT:g} s"
        except EOFError:
            problem = "died during its imports"
        self._kill()
        return f"the forkserver {problem}:\n{self._output()}"

    def _kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read()[-8000:].decode(errors="replace")
