"""One node's part in one run, and the leader's view of all those parts.

A node has a folder of its own in the run's, with its sandbox, its output and its `report`. The
leader steers all nodes by its `orders`, which go through the stages of `Stage` in their order.
"""

import contextlib
import enum
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from harness.events.log import for_the_owner
from harness.sandbox import joining
from harness.sandbox.control import Sandbox, SandboxFiles, discard_memory, python_calling
from harness.scripts.folder import RunFolder
from harness.scripts.hangs import HangWatch
from harness.scripts.machines import pulse
from harness.scripts.machines.pulse import POLL_SECONDS, Listener, Pulse, names_in
from harness.status import Status
from harness.termination import sigterm_interrupts

ORDERS, REPORT, OUTPUT = "orders", "report", "output"
SECONDS_FOR_LAST_WORDS = 5  # of the other nodes, once a run has failed


class Stage(enum.IntEnum):
    RUNNING = 0
    DRY_RUN = 1
    ENDED = 2


class Orders(Struct, frozen=True):
    stage: Stage = Stage.RUNNING
    wants_stacks: bool = False


class Report(Struct, frozen=True):
    host: str
    stage: Stage = Stage.RUNNING
    status: int | None = None  # of its line, if that has come to its own end
    hangs: bool = False
    stacks: str = ""
    was_interrupted: bool = False
    log_sizes: dict[str, int] = {}  # at its end, as its machine sees the files


def take_part(
    folder: RunFolder,
    line: str,
    variables: Mapping[str, str],
    exit_status: Callable[[Sandbox], int | None] = lambda sandbox: sandbox.process.poll(),
    is_called_off: Callable[[], object] = lambda: False,
) -> None:
    """Runs the line in a sandbox on this machine, until it ends or the leader ends it."""
    reporting: Pulse[Report] = Pulse(folder.local / REPORT)
    leader = Listener(folder.path / ORDERS, Orders)
    report = Report(host=socket.gethostname())
    with open(folder.local / OUTPUT, "wb", opener=for_the_owner) as output:
        sandbox = Sandbox(line, folder.sandbox, folder.path.parent, variables, output)
    watch = HangWatch(folder, sandbox)
    was_interrupted = True
    try:
        while folder.path.name in names_in(folder.path.parent) and not is_called_off():
            names_in(folder.path)  # so that the ranks see the leader's messages
            orders = leader.listen() or Orders()
            report = replace(report, status=exit_status(sandbox))
            if orders.stage is Stage.ENDED or report.status is not None:
                if orders.wants_stacks:
                    watch.take_stacks()
                was_interrupted = False
                break
            if leader.is_silent:
                break
            if orders.stage is Stage.DRY_RUN and report.stage is Stage.RUNNING:
                sandbox.begin_dry_run()
            hangs = watch.hangs(folder.progress().attempts)
            report = replace(report, stage=orders.stage, hangs=hangs, stacks=watch.stacks)
            reporting.beat(report)
            time.sleep(POLL_SECONDS)
    finally:
        sandbox.end_and_wait()
        discard_memory(sandbox.folder)  # the leader may still want the files
        last = replace(report, stage=Stage.ENDED, stacks=watch.stacks)
        reporting.beat(replace(last, was_interrupted=was_interrupted, log_sizes=_sizes(folder)))


def host_the_tasks() -> None:
    """What the first task of an `srun` becomes on another machine. Its program is in `sys.argv`."""
    run, node, *words = sys.argv[1:]
    folder = RunFolder(Path(run), node)
    variables = os.environ | {joining.SANDBOX: str(folder.sandbox), joining.NODE: node}
    joined = python_calling("harness.sandbox.joining", "run_joined()")
    task: subprocess.Popen[bytes] | None = None

    def exit_status(sandbox: Sandbox) -> int | None:
        """The sandbox must last while any task is in it. It is for `srun` to say how they ended."""
        nonlocal task
        sandbox.wait_until_started()
        # The launcher of an MPI job hands its tasks open files.
        task = task or subprocess.Popen([*joined, *words], env=variables, close_fds=False)
        tasks = map(int, names_in(folder.local / joining.TASKS))
        has_ended = task.poll() is not None and not any(map(sandbox.holds, tasks))
        return sandbox.process.poll() or (0 if has_ended else None)

    with contextlib.suppress(KeyboardInterrupt), sigterm_interrupts():
        take_part(folder, "exec sleep 1000000", variables, exit_status)
    status = task.poll() if task else None
    # A task that the leader ended has not failed, and `srun` is not to end the others for it.
    orders = Listener(folder.path / ORDERS, Orders).listen()
    if orders and orders.stage is Stage.ENDED:
        sys.exit(0)
    if status is None:
        sys.exit(Status.CANNOT_JUDGE)
    sys.exit(status if status >= 0 else 128 - status)


def _sizes(folder: RunFolder) -> dict[str, int]:
    sizes = {}
    for name in names_in(folder.log):
        # Under NFS, only opening a file makes sure of its size.
        with contextlib.suppress(OSError), open(folder.log / name, "rb") as file:
            sizes[name] = os.fstat(file.fileno()).st_size
    return sizes


class OtherNodes:
    """For the leader. With no other node it does nothing."""

    def __init__(self, folder: RunFolder, expected: Collection[str] = ()) -> None:
        """Besides the agents that are `expected`, a task of `srun` may come at any time."""
        self._folder = folder
        self._orders = Orders()
        self._ordering: Pulse[Orders] = Pulse(folder.path / ORDERS)
        self._nodes = {node: self._listener(node) for node in expected}

    def _listener(self, node: str) -> Listener[Report]:
        return Listener(self._folder.path / node / REPORT, Report)

    def __len__(self) -> int:
        return len(self._nodes)

    def poll(self) -> None:
        """To be called often, or the others take the leader for dead."""
        for name in names_in(self._folder.path):
            if name.startswith(joining.NODE_PREFIX) and name not in self._nodes:
                self._nodes[name] = self._listener(name)
        if self._nodes:
            self._ordering.beat(self._orders)
        for listener in self._nodes.values():
            listener.listen()

    def _reports(self) -> list[Report]:
        return [listener.state for listener in self._nodes.values() if listener.state]

    def _behind(self, stage: Stage) -> dict[str, Listener[Report]]:
        return {
            node: listener
            for node, listener in self._nodes.items()
            if listener.state is None or listener.state.stage < stage
        }

    @property
    def have_ended(self) -> bool:
        return not self._behind(Stage.ENDED)

    @property
    def succeeded(self) -> bool:
        return self.have_ended and not self.loss() and not self.failure()

    @property
    def all_hang(self) -> bool:
        """Of those that still run."""
        return all(node.state and node.state.hangs for node in self._behind(Stage.ENDED).values())

    @property
    def stacks(self) -> str:
        return "".join(report.stacks for report in self._reports())

    def loss(self) -> str:
        """Says which node has dropped out, if any has."""
        for node, listener in self._behind(Stage.ENDED).items():
            if listener.is_silent:
                return pulse.silence_of(listener.state.host if listener.state else node)
        interrupted = (report.host for report in self._reports() if report.was_interrupted)
        return next((f"{host} was interrupted" for host in interrupted), "")

    def failure(self) -> tuple[Report, Path] | None:
        """The first node whose line has failed, and that line's output."""
        for node, listener in self._nodes.items():
            if listener.state and listener.state.status and listener.state.stage is Stage.ENDED:
                return listener.state, self._folder.path / node / OUTPUT
        return None

    def sandboxes(self) -> list[SandboxFiles]:
        return [SandboxFiles(RunFolder(self._folder.path, node).sandbox) for node in self._nodes]

    def begin_dry_run(self) -> None:
        self._reach(Orders(Stage.DRY_RUN), pulse.SILENT_SECONDS)

    def end(self, has_failed: bool, wants_stacks: bool = False) -> str:
        """Returns why their logs may not be whole on this machine, or nothing if they are."""
        seconds = SECONDS_FOR_LAST_WORDS if has_failed else 2 * pulse.SILENT_SECONDS
        deadline = self._reach(Orders(Stage.ENDED, wants_stacks), seconds)
        if has_failed or not self._nodes:
            return ""
        if not self.have_ended or self.loss():
            return self.loss() or f"another node did not end its ranks within {seconds:g} s"
        while not self._sees_all_logs():
            if time.monotonic() > deadline:
                return "what other nodes wrote to the shared folder does not show on this one"
            time.sleep(POLL_SECONDS)
        return ""

    def _reach(self, orders: Orders, seconds: float) -> float:
        self._orders, deadline = orders, time.monotonic() + seconds
        self.poll()
        while time.monotonic() < deadline:
            if all(listener.is_silent for listener in self._behind(orders.stage).values()):
                break
            time.sleep(POLL_SECONDS)
            self.poll()
        return deadline

    def _sees_all_logs(self) -> bool:
        seen = _sizes(self._folder)
        return all(
            seen.get(name, 0) >= size
            for report in self._reports()
            for name, size in report.log_sizes.items()
        )
