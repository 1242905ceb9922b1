"""Importing this gives torch the emulated GPUs, for good."""

import ctypes
import warnings

from harness.emulated import build, composites, cuda_api, nccl
from harness.startup.imports import import_after

_native = ctypes.CDLL(str(build()))
_native.switch_on()
cuda_api.install(_native)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that kernels are overridden
    composites.install()
    nccl.install()

# Whoever loads a library's kernels gets these, in a test of the user's own too.
import_after("colossalai.kernel.kernel_loader", "harness.engines.colossalai.standins.kernels")
import_after("deepspeed.ops.op_builder.builder", "harness.engines.deepspeed.standins.kernels")
