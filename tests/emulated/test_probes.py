"""What libraries ask about the GPU and its software, and the rest of `torch.cuda`."""

import dataclasses
import importlib.util
import inspect
import os
import pickle
import shutil
import subprocess
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from harness import emulated
from harness.building import package_folder
from harness.emulated import gpu, nvml, stand_ins
from harness.ranks import gpus

on_a_gpu = pytest.mark.dist(world_size=1)


def output_of(*command, **variables):
    environment = os.environ | variables
    return subprocess.check_output(command, env=environment, text=True, timeout=120)


@on_a_gpu
def test_torch_nvcc_and_nvidia_smi_agree():
    from torch.utils.cpp_extension import CUDA_HOME

    assert shutil.which("nvcc") == f"{CUDA_HOME}/bin/nvcc" == f"{os.environ['CUDA_HOME']}/bin/nvcc"
    assert f"release {torch.version.cuda}, " in output_of("nvcc", "-V")
    properties = torch.cuda.get_device_properties(1)
    mebibytes = properties.total_memory // 2**20
    query = "--query-gpu=name,uuid,compute_cap,memory.total,fan.speed"
    assert output_of("nvidia-smi", query, "--format=csv,noheader", "--id=1") == (
        f"{properties.name}, GPU-{properties.uuid}, 8.0, {mebibytes} MiB, [N/A]\n"
    )
    assert len(output_of("nvidia-smi", "-L").splitlines()) == torch.cuda.device_count()
    assert torch.cuda.get_device_capability() == (8, 0)
    assert "sm_80" in torch.cuda.get_arch_list()
    assert torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.cuda.is_tf32_supported()
    assert torch.distributed.is_nccl_available()
    assert torch.cuda.nccl.version() >= (2, 10)
    assert torch.backends.cudnn.is_available()
    assert torch.backends.cudnn.version() > 90000


@on_a_gpu
def test_the_properties_are_all_that_torch_declares():
    stubs = (package_folder("torch") / "_C" / "__init__.pyi").read_text()
    declared = stubs.split("class _CudaDeviceProperties:\n")[1].split("\n\n")[0]
    names = {line.split(":")[0].strip() for line in declared.splitlines()}
    assert "gcnArchName" in names
    assert names <= dataclasses.asdict(torch.cuda.get_device_properties()).keys()


@on_a_gpu
def test_the_capability_can_be_set_and_a_gpu_keeps_its_uuid_under_any_index():
    second = torch.cuda.get_device_properties(1).uuid
    os.environ.update({gpu.CAPABILITY: "9.0", "CUDA_VISIBLE_DEVICES": f"3,GPU-{second}"})
    assert torch.cuda.get_device_capability() == (9, 0)
    assert output_of("nvidia-smi", "--query-gpu=compute_cap", "-i", "0") == "compute_cap\n9.0\n"
    assert torch.cuda.get_device_properties(1).uuid == second
    assert torch.cuda.get_device_properties(0).pci_bus_id == gpu.properties(3).pci_bus_id
    os.environ[gpu.CAPABILITY] = "hopper"
    with pytest.raises(ValueError, match=r"choose from 8\.0"):
        torch.cuda.get_device_capability()


def test_the_emulated_nvidia_smi_is_no_sign_of_a_real_gpu(monkeypatch):
    before = gpus._sign_of_a_gpu()
    for name, value in emulated.variables().items():
        monkeypatch.setenv(name, value)
    assert (gpus._sign_of_a_gpu() is None) == (before is None)


@on_a_gpu
def test_each_call_without_arguments_answers_or_says_that_it_cannot_run():
    modules = [torch.cuda, torch.cuda.memory, torch.cuda.nvtx, torch.cuda.profiler]
    modules += [torch.cuda.tunable, torch.accelerator, torch.backends.cuda]
    answered = set()
    for module in modules:
        for name in module.__all__:
            function = getattr(module, name, None)
            if not inspect.isfunction(function):
                continue
            try:
                inspect.signature(function).bind()
            except TypeError:
                continue
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # some are deprecated
                    function()
                answered.add(name)
            except NotImplementedError as error:
                assert emulated.NO_KERNEL in str(error), name  # noqa: PT017
            except ModuleNotFoundError as error:  # as on a GPU
                assert "nvidia-ml-py" in str(error) or "pynvml" in str(error), name  # noqa: PT017
    assert {"memory_summary", "host_memory_stats", "get_gencode_flags", "start"} <= answered


@on_a_gpu
def test_memory_statistics_count_bytes_and_blocks_by_pool(tmp_path):
    with torch.cuda.device(5):
        torch.cuda.reset_accumulated_memory_stats()
        torch.cuda.reset_peak_memory_stats()
        kept = torch.empty(1024, dtype=torch.uint8, device="cuda")
        torch.empty(2**21, dtype=torch.uint8, device="cuda")
        statistics = torch.cuda.memory_stats()
        assert statistics["allocated_bytes.small_pool.current"] == kept.nbytes
        assert statistics["allocated_bytes.large_pool.freed"] == 2**21
        assert statistics["reserved_bytes.all.peak"] == 2**21 + 1024
        assert statistics["allocation.all.allocated"] == 2
        assert statistics["active.all.current"] == 1
        assert "2049 KiB" in torch.cuda.memory_summary()
        address = torch.cuda.caching_allocator_alloc(512)
        assert torch.accelerator.memory_allocated() == 1536
        torch.cuda.caching_allocator_delete(address)
        assert torch.cuda.mem_get_info() == (gpu.MEMORY_BYTES - 1024, gpu.MEMORY_BYTES)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            assert pool.use_count() == 2
    before = torch.cuda.host_memory_stats()["active_bytes.current"]
    pinned = torch.empty(64, pin_memory=True)
    assert torch.cuda.host_memory_stats()["active_bytes.current"] == before + pinned.nbytes
    torch.cuda.memory._record_memory_history(max_entries=10)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot")
    assert pickle.loads((tmp_path / "snapshot").read_bytes())["segments"] == []
    assert "CUDA's memory snapshots, by empty ones" in stand_ins.in_use()


@on_a_gpu
@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_settings_that_a_cpu_build_refuses_are_taken():
    assert torch.backends.cuda.preferred_blas_library("cublaslt").name == "Cublaslt"
    assert torch.backends.cuda.preferred_linalg_library("cusolver").name == "Cusolver"
    torch.backends.cuda.cufft_plan_cache.max_size = 8
    assert torch.backends.cuda.cufft_plan_cache[0].max_size == 8
    for tensor_type in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        torch.set_default_tensor_type(tensor_type)
        assert nn.Linear(1, 1).weight.type() == "torch.cuda.HalfTensor"
        assert torch.cuda.FloatTensor([2]).tolist() == [2]
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.ones(1).type() == "torch.FloatTensor"


@on_a_gpu
def test_an_external_stream_is_the_stream_whose_handle_it_has():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.cuda_stream)):
        assert torch.cuda.current_stream() == stream
    assert torch.cuda.get_stream_from_external(stream.cuda_stream) == stream
    with pytest.raises(NotImplementedError, match=emulated.NO_KERNEL):
        torch.cuda.ExternalStream(0x7F00_0000_0000)


@on_a_gpu
def test_a_profile_with_cuda_activities_has_the_ops():
    kinds = torch.profiler.ProfilerActivity
    ones = torch.ones(4, 4, device="cuda")
    for activities in ([kinds.CUDA], None, [kinds.CPU, kinds.CUDA]):
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            ones @ ones
    assert "aten::mm" in profile.key_averages().table(sort_by="self_cuda_time_total")
    with torch.autograd.profiler.profile(use_device="cuda") as older:
        ones @ ones
    assert older.profiler_kind == torch.autograd.ProfilerState.KINETO  # which needs no CUDA event
    assert any("a profile of CUDA's kernels" in name for name in stand_ins.in_use())
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
        assert torch.cuda.nvtx.range_push("step") == torch.cuda.nvtx.range_pop() == 0


@on_a_gpu
@pytest.mark.parametrize("inputs_on", ["cpu", "cuda"])
def test_data_parallel_gives_the_gradients_of_one_gpu(inputs_on):
    model, inputs = nn.Linear(4, 3).double().cuda(), torch.randn(7, 4, device=inputs_on).double()
    expected = torch.autograd.grad(model(inputs.cuda()).square().sum(), model.weight)[0]
    nn.DataParallel(model, device_ids=[0, 1, 2])(inputs).square().sum().backward()
    torch.testing.assert_close(model.weight.grad, expected)


@on_a_gpu
def test_cuda_sources_are_refused_before_anything_is_built(tmp_path):
    from torch.utils import cpp_extension

    refusal = rf"scale {emulated.NO_KERNEL}. It was called at \S*test_probes.py"
    with pytest.raises(NotImplementedError, match=refusal):
        cpp_extension.load_inline("scale", "", "// a kernel", build_directory=str(tmp_path))
    with pytest.raises(NotImplementedError, match=refusal):
        cpp_extension.load("scale", [str(tmp_path / "cuda.cu")], build_directory=str(tmp_path))
    compiled = subprocess.run(["nvcc", "-c", "scale.cu"], capture_output=True, text=True)
    assert compiled.returncode == 1
    assert f"scale.cu {emulated.NO_KERNEL}" in compiled.stderr


@on_a_gpu
def test_nvml_describes_the_same_gpus():
    pynvml = SimpleNamespace()  # nvidia-ml-py is no dependency, and all of these are replaced
    nvml.install(pynvml)
    held = torch.empty(256, device="cuda:6")
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(6).uuid}")
    assert handle == pynvml.nvmlDeviceGetHandleByIndex(6)
    assert pynvml.nvmlDeviceGetMemoryInfo(handle).used == held.nbytes
    assert pynvml.nvmlDeviceGetCudaComputeCapability(handle) == torch.cuda.get_device_capability()


@on_a_gpu
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_bitsandbytes_runs_its_kernels_for_the_cpu():
    import bitsandbytes

    weights = [nn.Parameter(torch.ones(4096, device="cuda")) for _ in range(2)]
    for weight, kind in zip(
        weights, (bitsandbytes.optim.AdamW8bit, torch.optim.AdamW), strict=True
    ):
        weight.grad = torch.linspace(1, 2, 4096, device="cuda")
        kind([weight], lr=0.1).step()
    torch.testing.assert_close(*weights)
    assert any(name.startswith("bitsandbytes") for name in stand_ins.in_use())
