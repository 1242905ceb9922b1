"""torch's record of the collectives that each rank has issued, fetched when ranks hang."""

import _thread
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class FlightRecord(NamedTuple):
    last_collective: str = ""
    folder: str = ""  # where the whole of it was kept, if it was


def fetch(
    requests: Mapping[int, Callable[[Path], None]], timeout: float, keep: bool
) -> dict[int, FlightRecord]:
    """Asks each rank for its record, in a file that is named as `torchfrtrace` expects."""
    folder = Path(tempfile.mkdtemp(prefix="shardcheck-hang-"))
    files = {rank: folder / f"trace_{rank}" for rank in requests}
    for rank, request in requests.items():
        request(files[rank])
    deadline = time.monotonic() + timeout
    while not all(map(Path.exists, files.values())) and time.monotonic() < deadline:
        time.sleep(0.01)
    kept = str(folder) if keep and any(folder.iterdir()) else ""
    records = {rank: FlightRecord(_last_collective(file), kept) for rank, file in files.items()}
    if not kept:
        shutil.rmtree(folder, ignore_errors=True)
    return records


def answer_requests(fd: int) -> None:
    """On a rank: writes the record to each path that arrives, while the main thread is stuck."""
    _thread.start_new_thread(_serve, (fd,))


def _serve(fd: int) -> None:
    with suppress(OSError):
        while path := os.read(fd, 4096):
            unfinished = Path(os.fsdecode(path + b".part"))
            unfinished.write_bytes(_record())
            unfinished.rename(os.fsdecode(path))


def _record() -> bytes:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        return b""
    name = "_dump_nccl_trace" if "nccl" in dist.get_backend() else "_dump_fr_trace"
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, name, None)  # gloo's is recent
    return dump() if dump else b""


def _last_collective(file: Path) -> str:
    record = file.read_bytes() if file.exists() else b""
    entries = pickle.loads(record).get("entries") if record else None
    if not entries:
        return ""
    last = entries[-1]
    shapes = ", ".join(str(tuple(shape)) for shape in last["input_sizes"][:3])
    number = f"number {last['collective_seq_id']} of its group"
    of_shapes = f" of {shapes}" if shapes else ""
    return f"last collective: {last['profiling_name']}{of_shapes}, {number}"
