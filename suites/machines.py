"""Two machines on this one: namespaces with their own network, host name and process ids.

A veth pair joins them, and nothing else can be reached from either. They share the file system.
"""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # of a range that is reserved for examples
INTERFACE = "link0"
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]


def why_impossible() -> str:
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"there is no {missing[0]}"
    words = [*_UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
    tried = subprocess.run(words, capture_output=True, text=True, timeout=60)
    return f"namespaces cannot be made: {tried.stderr.strip()}" if tried.returncode else ""


class Machine:
    def __init__(self, name: str) -> None:
        self.name = name
        # The shell is its init, and collects its orphans.
        line = f"hostname {name}; echo ready; while true; do sleep 1; done"
        self._holder = subprocess.Popen([*_UNSHARE, "sh", "-c", line], stdout=subprocess.PIPE)
        assert self._holder.stdout
        self._holder.stdout.readline()
        (self.init,) = psutil.Process(self._holder.pid).children()

    def start(
        self, words: Sequence[str], variables: Mapping[str, str] = {}, **options: Any
    ) -> subprocess.Popen[str]:
        enter = ["nsenter", "--target", str(self.init.pid), "--net", "--uts", "--pid", "--mount"]
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, **variables}
        words = [*enter, f"--wd={Path.cwd()}", *words]
        return subprocess.Popen(words, env=variables, text=True, **options)

    def run(self, line: str) -> None:
        assert self.start(["sh", "-ec", line]).wait(60) == 0

    def programs(self) -> list[str]:
        """The names of those that run on it, besides its init."""
        ours, found = os.readlink(f"/proc/{self.init.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{process.pid}/ns/pid") == ours
                if (
                    is_here
                    and process != self.init
                    and process.cmdline() not in ([], ["sleep", "1"])
                ):
                    found.append(process.name())
        return found

    def die(self) -> None:
        """As in a power cut: the kernel kills all its processes at once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()
        if self._holder.returncode is None:
            self._holder.communicate(timeout=60)


@contextlib.contextmanager
def two_machines() -> Iterator[list[Machine]]:
    with contextlib.ExitStack() as stack:
        machines = []
        for name in ("first", "second"):
            machines.append(Machine(name))
            stack.callback(machines[-1].die)
        ends = [["name", INTERFACE, "netns", str(machine.init.pid)] for machine in machines]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for machine, address in zip(machines, ADDRESSES, strict=True):
            machine.run(
                f"ip link set lo up; ip address add {address}/24 dev {INTERFACE}; "
                f"ip link set {INTERFACE} up"
            )
        yield machines


def wait_until_there_is(folder: Path, pattern: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(FileNotFoundError):  # a folder went while it was searched
            if any(folder.glob(pattern)):
                return
        assert time.monotonic() < deadline, f"no {pattern} has come in {folder}"
        time.sleep(0.05)
