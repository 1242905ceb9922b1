"""Shares a machine's GPUs between processes: all that a call needs or none, in order of asking.

A waiter holds a *ticket* for each device that it could use, and may take a device only when no
earlier ticket for it is alive. The earliest waiter is first in all its queues, so nobody waits
in a circle, and later small requests cannot starve a large one. Tickets and leases are file
locks, which the system releases when their holder dies.
"""

from __future__ import annotations

import itertools
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from harness.ranks.errors import RanksError

if TYPE_CHECKING:
    from filelock import BaseFileLock

#: Not under TMPDIR, which schedulers give to each job apart.
DEFAULT_PARENT = "/tmp"
POLL_SECONDS = 0.02
POLLS_IN_SILENCE = 500


@contextmanager
def lease(
    devices: Sequence[str], count: int, preferred: Iterable[Sequence[str]] = ()
) -> Iterator[tuple[str, ...]]:
    """Waits for ``count`` of the devices, and takes one of the ``preferred`` sets if it is free."""
    if not 0 < count <= len(set(devices)):
        raise ValueError(f"cannot lease {count} of {len(set(devices))} devices")
    folder = _shared_folder()
    guard, wishes = _lock(folder / "guard"), [tuple(w) for w in preferred if len(w) == count]
    with ExitStack() as held:
        with ExitStack() as tickets:
            with guard:
                turn = f"{time.monotonic_ns():020}"
                for device in devices:
                    tickets.enter_context(_lock(folder / f"{_file_name(device)}+{turn}"))
            for attempt in itertools.count():
                with guard:
                    free = [device for device in devices if _is_free(folder, device, turn)]
                    if len(free) >= count:
                        met = (wish for wish in wishes if set(wish) <= set(free))
                        chosen = next(met, tuple(free[:count]))
                        for device in chosen:
                            held.enter_context(_lock(folder / _file_name(device)))
                        break
                if attempt == POLLS_IN_SILENCE:
                    wanted = f"{count} of {', '.join(devices)}"
                    print(f"shardcheck: waiting for {wanted}, leased in {folder}", file=sys.stderr)
                time.sleep(POLL_SECONDS)
        yield chosen


def _is_free(folder: Path, device: str, turn: str) -> bool:
    """Called under the guard. It also clears away the earlier tickets that are done with."""
    name = _file_name(device)
    for ticket in folder.glob(f"{name}+*"):
        if ticket.name != f"{name}+{turn}":
            if not _is_held(ticket):
                with suppress(PermissionError):  # another user's, whose next lease clears it
                    ticket.unlink(missing_ok=True)
            elif ticket.name < f"{name}+{turn}":
                return False
    return not _is_held(folder / name)


def _is_held(path: Path) -> bool:
    from filelock import Timeout

    try:
        with _lock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _lock(path: Path) -> BaseFileLock:
    from filelock import FileLock  # here, because importing it takes longer than the whole plugin

    return FileLock(path, mode=0o666)


def _file_name(device: str) -> str:
    return f"device-{quote(device, safe='')}"


def _shared_folder() -> Path:
    """Every user of the GPUs takes part. It is sticky, so that none removes another's locks."""
    parent = DEFAULT_PARENT if os.access(DEFAULT_PARENT, os.W_OK) else tempfile.gettempdir()
    named = os.environ.get("SHARDCHECK_LEASES")
    folder = Path(named) if named else Path(parent, "shardcheck-leases")
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    remedy = "or name another folder in SHARDCHECK_LEASES"
    if folder.is_symlink() and folder.lstat().st_uid not in (0, os.geteuid()):
        raise RanksError(f"{folder} is another user's link: have it removed, {remedy}")
    mode = folder.stat().st_mode
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        try:
            folder.chmod(mode | stat.S_ISVTX)
        except PermissionError:
            if not named:  # a container's volume may be like this, and be private all the same
                raise RanksError(
                    f"any user can delete the locks in {folder}: "
                    f"have its owner run `chmod +t {folder}`, {remedy}"
                ) from None
    return folder
