"""Importing this gives torch the emulated GPUs, for good."""

import warnings

from harness.emulated import (
    apex,
    cuda_api,
    data_parallel,
    graphs,
    inductor,
    memory_api,
    nccl,
    operators,
    probes,
    profilers,
    race_reports,
    tasks,
    triton_kernels,
)
from harness.emulated.library import native
from harness.startup.imports import import_after

native.switch_on()
cuda_api.install()
probes.install()
memory_api.install()
profilers.install()
data_parallel.install()
graphs.install()
inductor.install()
apex.install()
triton_kernels.install()
race_reports.install()
tasks.install()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that kernels are overridden
    operators.install()
    nccl.install()

# Whoever loads a library's kernels gets these, in a test of the user's own too.
import_after("colossalai.kernel.kernel_loader", "harness.engines.colossalai.standins.kernels")
import_after("colossalai.utils.safetensors", "harness.engines.colossalai.standins.async_writer")
for _builders in ("deepspeed.ops.op_builder.builder", "op_builder.builder"):
    import_after(_builders, "harness.engines.deepspeed.standins.kernels", "install")
import_after("torch.utils.cpp_extension", "harness.emulated.extensions", "install")
import_after("bitsandbytes.cuda_specs", "harness.engines.standins.bitsandbytes_kernels", "hide_gpu")
import_after("bitsandbytes._ops", "harness.engines.standins.bitsandbytes_kernels", "skip_cuda")
import_after("transformers.modeling_utils", "harness.emulated.hub_kernels", "explain_refusal")
import_after(
    "torch.testing._internal.distributed.multi_threaded_pg",
    "harness.emulated.threaded_groups",
    "install",
)
import_after(
    "megatron.core.transformer.moe.moe_utils",
    "harness.engines.megatron.standins",
    "mend_router_when_used",
)
