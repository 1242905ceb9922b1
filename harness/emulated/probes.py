"""Answers torch's questions on which GPU this is, and which CUDA, cuDNN and NCCL come with it.

The answers come from gpu.py, and are the same in CPU and CUDA builds of torch.
"""

import logging
import os
import sys
from typing import Any

import torch

from harness.emulated import gpu, toolkit
from harness.emulated.bindings import bind, nothing, refusal, setting

# TunableOp times cuBLAS's kernels to choose among them. These calls only set it up.
_TUNING_SETTINGS = [
    ("is_enabled", "enable", False),
    ("tuning_is_enabled", "tuning_enable", True),
    ("get_max_tuning_duration", "set_max_tuning_duration", 30),
    ("get_max_tuning_iterations", "set_max_tuning_iterations", 100),
    ("get_filename", "set_filename", ""),
]
_OTHER_TUNING_CALLS = [
    "get_results", "get_validators", "read_file", "write_file", "write_file_on_exit",
    "get_rotating_buffer_size", "set_rotating_buffer_size", "set_numerical_check_tolerances",
]  # fmt: skip


def _properties(index: int) -> gpu.Properties:
    return gpu.properties(gpu.visible_numbers()[index])


def _arch_flags() -> str:
    return " ".join(f"sm_{capability.replace('.', '')}" for capability in gpu.CAPABILITIES)


def _nccl_version_number() -> int:
    major, minor, patch = gpu.NCCL_VERSION
    return major << 32 | minor << 16 | patch


def _supported_dtypes(index: int) -> dict[str, Any]:
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return {"supported_dtypes": dtypes}


def _tuning() -> dict[str, Any]:
    prefix = "_cuda_tunableop_"
    bindings = {prefix + name: refusal("torch.cuda.tunable") for name in _OTHER_TUNING_CALLS}
    for getter, setter, default in _TUNING_SETTINGS:
        bindings |= setting(prefix + getter, prefix + setter, default)
    untuned = "_cuda_record_untuned_"
    return bindings | setting(untuned + "is_enabled", untuned + "enable", False)


def _describe_cudnn() -> None:
    """It is there, but takes no tensor, so that an RNN does not lay its weights out for it."""
    major, minor, patch = gpu.CUDNN_VERSION
    module = torch.backends.cudnn.m  # type: ignore[attr-defined]
    module.version = lambda: 10000 * major + 100 * minor + patch
    module.is_acceptable = lambda tensor: False
    vars(torch._C).update(_has_cudnn=True)
    type(torch.backends.cudnn).benchmark_limit = 10  # type: ignore[attr-defined]
    bind(setting("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", 10))
    bind(
        setting(
            "_cuda_get_conv_benchmark_empty_cache", "_cudnn_set_conv_benchmark_empty_cache", True
        )
    )


def _accept_library_settings() -> None:
    """Those that choose among cuBLAS's, cuSOLVER's and cuFFT's kernels, or size their caches."""
    bind(setting("_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize", 2**23))
    bind(setting("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", 2**20))
    for kind in ("blas", "linalg"):
        getter, setter = f"_get_{kind}_preferred_backend", f"_set_{kind}_preferred_backend"
        bind(setting(getter, setter, default=getattr(torch._C, getter)()))
    plans: Any = torch.backends.cuda.cuFFTPlanCache
    plans.size, plans.max_size, plans.clear = 0, 4096, nothing


def install() -> None:
    gpu.capability()  # a wrong value is an error now, and not in some library's guarded probe
    torch.version.cuda = gpu.cuda_version()
    # Told of CUDA, torch expects the Triton that comes with a CUDA build.
    logging.getLogger("torch.utils.flop_counter").addFilter(
        lambda record: "triton not found" not in record.getMessage()
    )
    os.environ[toolkit.PYTHON] = sys.executable  # so that nvcc's version is this torch's
    vars(torch._C).update(
        _has_cuda=True, _has_cusparselt=False, _CudaDeviceProperties=gpu.Properties
    )
    vars(torch.cuda).update(
        _CudaDeviceProperties=gpu.Properties,
        _get_device_properties=_properties,
        # These two load NVML's library by themselves.
        _raw_device_count_nvml=lambda: gpu.count(),
        _raw_device_uuid_nvml=lambda: [gpu.uuid_name(number) for number in range(gpu.count())],
    )
    bind(
        {
            "_nccl_version": _nccl_version_number,
            "_nccl_version_suffix": lambda: b"",
            "_cuda_getArchFlags": _arch_flags,
            "_cuda_getCompiledVersion": gpu.cuda_version_number,
            "_cuda_canDeviceAccessPeer": lambda one, other: one != other,
            "_accelerator_getDeviceCapability": _supported_dtypes,
            **_tuning(),
        }
    )
    _describe_cudnn()
    _accept_library_settings()
