"""Importing this gives ColossalAI's asynchronous checkpoints a writer that runs on emulated GPUs.

ColossalAI takes its writer from TensorNVMe, whose compiled part calls into CUDA, and so can be
neither built nor used without it. That writer's threads copy each tensor to the CPU on a stream of
the writer's own, and then write its bytes. This one does both at once. To race detection, the copy
is still a kernel on such a stream, which waits for no other and lasts until it is synchronized.
"""

import ctypes
from pathlib import Path

import torch
from colossalai.utils import safetensors
from torch import Tensor

from harness.emulated import races, stand_ins
from harness.emulated.library import ops


class AsyncFileWriter:
    def __init__(
        self, path: str, n_entries: int = 16, backend: str | None = None, n_tasks: int = 0
    ) -> None:
        stand_ins.note("TensorNVMe's asynchronous file writer, by one that writes at once")
        self.offset = 0
        self._path = Path(path).absolute()
        self._stream = torch.cuda.Stream()
        self._tensors_in_flight: list[Tensor] = []
        self._path.touch()  # TensorNVMe too keeps the end of a longer file that was there

    def write(self, data: bytes) -> int:
        self._write_at(self.offset, data)
        return len(data)

    def write_raw(self, owner: object, address: int, n_bytes: int, offset: int) -> None:
        if isinstance(owner, Tensor) and owner.is_cuda:
            raise RuntimeError("write_raw was given a GPU's memory, which TensorNVMe cannot read")
        if isinstance(owner, Tensor):
            ops.host_used(owner, "write_raw")
        self._write_at(offset, _memory_at(address, n_bytes))

    def write_tensor(self, tensor: Tensor, pinned: Tensor | None = None) -> None:
        if tensor.is_cuda:
            self._tensors_in_flight.append(tensor)
            with torch.cuda.stream(self._stream), races.as_one_kernel("write_tensor", [tensor], []):
                tensor = tensor.cpu() if pinned is None else pinned.copy_(tensor)
        self.write_raw(tensor, tensor.data_ptr(), tensor.nbytes, self.offset)

    def register_h2d(self, num_tensors: int) -> None:
        """TensorNVMe counts the copies to wait for, which a stream has no need of."""

    def sync_before_step(self) -> None:
        self._stream.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()
        self._tensors_in_flight.clear()

    def __del__(self) -> None:
        if self._tensors_in_flight:
            self.synchronize()

    def _write_at(self, offset: int, data: bytes | memoryview) -> None:
        with self._path.open("r+b") as file:
            file.seek(offset)
            self.offset += file.write(data)


def _memory_at(address: int, n_bytes: int) -> memoryview:
    return memoryview((ctypes.c_char * n_bytes).from_address(address))


safetensors.AsyncFileWriter = AsyncFileWriter
