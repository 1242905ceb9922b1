"""nvcc and nvidia-smi, as far as libraries and launch scripts parse their output."""

import argparse
import os
import sys

from harness.emulated import NO_KERNEL, SWITCH, gpu, stand_ins

_MEBIBYTES = gpu.MEMORY_BYTES // 2**20
_SENSORS = ("utilization.", "temperature.", "power.draw", "memory.used", "memory.free")
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}


def nvcc(arguments: list[str]) -> str:
    version = gpu.cuda_version()
    architectures = [capability.replace(".", "") for capability in gpu.CAPABILITIES]
    if arguments in (["-V"], ["--version"]):
        return (
            "nvcc: the emulated GPUs' compiler driver\n"
            "It only answers questions.\n"
            "Built with shardcheck\n"
            f"Cuda compilation tools, release {version}, V{version}.0\n"
            f"Build cuda_{version}.r{version}/compiler.0_0"
        )
    if arguments in (["--list-gpu-arch"], ["-arch-ls"]):
        return "\n".join(f"compute_{number}" for number in architectures)
    if arguments in (["--list-gpu-code"], ["-code-ls"]):
        return "\n".join(f"sm_{number}" for number in architectures)
    source = next((word for word in arguments if word.endswith(".cu")), "nvcc's output")
    sys.exit(f"nvcc: {source} {NO_KERNEL}. Build it outside of the emulated command.")


def _fields(number: int) -> dict[str, tuple[object, str]]:
    """The value and the unit of each field of `--query-gpu`."""
    properties = gpu.properties(number)
    return {
        "index": (number, ""),
        "count": (gpu.count(), ""),
        "name": (gpu.NAME, ""),
        "uuid": (gpu.uuid_name(number), ""),
        "pci.bus_id": (gpu.pci_address(number), ""),
        "driver_version": (gpu.DRIVER_VERSION, ""),
        "compute_cap": (f"{properties.major}.{properties.minor}", ""),
        "compute_mode": ("Default", ""),
        "memory.total": (_MEBIBYTES, "MiB"),
        "memory.free": (_MEBIBYTES, "MiB"),
        "memory.used": (0, "MiB"),
        "utilization.gpu": (0, "%"),
        "utilization.memory": (0, "%"),
        "temperature.gpu": (gpu.IDLE_CELSIUS, ""),
        "power.draw": (f"{gpu.IDLE_WATTS:.2f}", "W"),
        "power.limit": (f"{gpu.MOST_WATTS:.2f}", "W"),
        "clocks.sm": (properties.clock_rate // 1000, "MHz"),
        "clocks.max.sm": (properties.clock_rate // 1000, "MHz"),
        "clocks.mem": (properties.memory_clock_rate // 1000, "MHz"),
        "clocks.max.memory": (properties.memory_clock_rate // 1000, "MHz"),
    }


def _query(numbers: list[int], names: list[str], formats: list[str]) -> str:
    names = [_ALIASES.get(name, name) for name in names]
    if "compute_capability" in names:  # accelerate asks for it, and expects the refusal
        print('Field "compute_capability" is not a valid field to query.')
        sys.exit(2)
    if any(name.startswith(_SENSORS) for name in names):
        stand_ins.note(gpu.IDLE_READINGS)
    rows = [[_fields(number).get(name, ("[N/A]", "")) for name in names] for number in numbers]
    lines = []
    if "noheader" not in formats:
        units = [f" [{unit}]" if unit else "" for _, unit in rows[0]]
        lines.append([name + unit for name, unit in zip(names, units, strict=True)])
    for row in rows:
        if "nounits" in formats:
            lines.append([str(value) for value, _ in row])
        else:
            lines.append([f"{value} {unit}".strip() for value, unit in row])
    return "\n".join(", ".join(line) for line in lines)


def _topology(numbers: list[int]) -> str:
    """NVLink joins every pair."""
    lines = [["", *(f"GPU{number}" for number in numbers)]]
    for number in numbers:
        lines.append([f"GPU{number}", *("X" if peer == number else "NV12" for peer in numbers)])
    return "\n".join("\t".join(line) for line in lines)


def nvidia_smi(arguments: list[str]) -> str:
    parser = argparse.ArgumentParser(prog="the emulated GPUs' nvidia-smi", allow_abbrev=False)
    parser.add_argument("command", nargs="?", choices=["topo"])
    parser.add_argument("-m", "--matrix", action="store_true")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="csv")
    options = parser.parse_args(arguments)

    numbers = list(range(gpu.count()))
    if options.id:
        named = [gpu.number_named(name) for name in options.id.split(",")]
        numbers = [number for number in named if number is not None]
        if numbers != named:
            sys.exit("No devices were found")
    formats = options.format.replace(" ", "").split(",")
    if options.command:
        return _topology(numbers)
    if options.query_gpu:
        return _query(numbers, options.query_gpu.replace(" ", "").split(","), formats)
    if options.query_compute_apps:
        return "" if "noheader" in formats else options.query_compute_apps.replace(",", ", ")
    listing = [f"GPU {number}: {gpu.NAME} (UUID: {gpu.uuid_name(number)})" for number in numbers]
    if not options.list_gpus:
        versions = f"Driver Version: {gpu.DRIVER_VERSION}  CUDA Version: {gpu.cuda_version()} "
        listing.insert(0, f"NVIDIA-SMI {gpu.DRIVER_VERSION}  {versions}")
    return "\n".join(listing)


def main(program: str, *arguments: str) -> None:
    if not os.environ.get(SWITCH):  # a process without emulated GPUs has inherited the PATH
        sys.exit(1)
    if output := {"nvcc": nvcc, "nvidia-smi": nvidia_smi}[program](list(arguments)):
        print(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
