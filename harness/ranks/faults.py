"""Turns an exception on a rank into text, since the exception itself may not pickle."""

import os
import re
import sys
import time
import traceback

from harness.ranks.errors import NotEnoughDevices, RankMisbehaved
from harness.ranks.wire import Fault, FaultKind, qualified_name

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_PEER_WENT_AWAY = re.compile(
    r"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe"
    r"|Failed to recv|Connection refused|Socket closed|ncclRemoteError|remote process exited",
    re.IGNORECASE,
)


def fault(kind: FaultKind, text: str) -> Fault:
    return Fault(kind, text, time.time())


def from_exception(error: BaseException) -> Fault:
    if pytest := sys.modules.get("pytest"):
        if isinstance(error, pytest.skip.Exception):
            return fault("skip", error.msg or "")
        if isinstance(error, pytest.xfail.Exception):
            return fault("xfail", error.msg or "")
    if (unittest := sys.modules.get("unittest")) and isinstance(error, unittest.SkipTest):
        return fault("skip", str(error))
    if isinstance(error, NotEnoughDevices):
        return fault("devices", str(error))
    if isinstance(error, RankMisbehaved):
        return fault("misbehaved", str(error))
    if isinstance(error, SystemExit):
        return fault("died", f"called sys.exit({error.code!r}) before finishing:\n{_trace(error)}")
    summary = "".join(traceback.format_exception_only(error))
    headline = next((line for line in summary.splitlines() if not line.startswith(" ")), "")
    return Fault(
        "raised",
        f"raised {headline[:200]}\n{_trace(error)}",
        time.time(),
        echo=isinstance(error, RuntimeError) and bool(_PEER_WENT_AWAY.search(summary)),
        lineage=tuple(map(qualified_name, type(error).__mro__)),
    )


def readable_stacks(dump: str) -> str:
    """faulthandler's output without our own frames, or the thread ids that differ by rank."""
    noise = (
        PACKAGE_FOLDER,
        'File "<string>", line 1 in <module>',
        "<no Python frame>",  # of each of gloo's threads that has ever called Python
        "Extension modules:",
    )
    lines = [line for line in dump.splitlines() if not any(each in line for each in noise)]
    threads = re.sub(r" 0x[0-9a-f]+", "", "\n".join(lines))
    return re.sub(r"(?m)^Thread .*:(\n\n|\n?\Z)", "", threads).rstrip()  # those that are all ours


def _trace(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and _is_plumbing(frames.tb_frame.f_globals):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    if sys.version_info < (3, 11):  # newer versions print notes themselves
        lines += [f"{note}\n" for note in getattr(error, "__notes__", ())]
    return "".join(lines).rstrip()


def _is_plumbing(module_globals: dict) -> bool:
    in_this_package = module_globals.get("__file__", "").startswith(PACKAGE_FOLDER)
    return in_this_package or module_globals.get("__tracebackhide__") is True
