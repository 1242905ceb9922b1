"""Importing this gives torch the emulated GPUs, for good."""

import warnings

from harness.emulated import composites, cuda_api, inductor, nccl, race_reports, tasks
from harness.emulated.library import native
from harness.startup.imports import import_after

native.switch_on()
cuda_api.install()
inductor.install()
race_reports.install()
tasks.install()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that kernels are overridden
    composites.install()
    nccl.install()

# Whoever loads a library's kernels gets these, in a test of the user's own too.
import_after("colossalai.kernel.kernel_loader", "harness.engines.colossalai.standins.kernels")
import_after("deepspeed.ops.op_builder.builder", "harness.engines.deepspeed.standins.kernels")
