"""Say what this machine can run, prove it with an all-reduce, and say how to get the rest."""

import argparse
import importlib.util
import os
import platform
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator

from harness import ranks
from harness.building import compiler
from harness.case import UsageError
from harness.engines.cuda_toolkit import cuda_tools
from harness.ranks.devices import ON_THE_CPU
from harness.ranks.gpus import find_gpus
from harness.run.rank_errors import without_our_frames
from harness.status import Status

RANKS = 2
TIMEOUT = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 if the all-reduce works on the backend that a run would use"


def run(arguments: argparse.Namespace) -> int:
    for title, lines in (("machine", _machine()), ("engines", _engines()), ("tools", _tools())):
        print(f"{title}:")
        for line in lines:
            print(f"  {line}", flush=True)
    print("backends:")
    on_the_cpu, on_gpus = _try_backend("gloo"), find_gpus()
    if on_gpus.usable:
        return Status.OK if _try_backend("nccl") else Status.FAILED
    _try_backend("emulated")
    if on_gpus.problem:
        print(f"  nccl: UNUSABLE, so a run stops: {on_gpus.problem}. {ON_THE_CPU}")
        return Status.FAILED
    print(f"  nccl: not available. {_why_no_gpu()}")
    return Status.OK if on_the_cpu else Status.FAILED


def _gpus() -> list[str]:
    return list(find_gpus().usable.values())


def _machine() -> Iterator[str]:
    from harness.engines.versions import library_version
    from harness.run.memory import GIB
    from harness.workload.size import available_bytes

    yield f"Python {platform.python_version()}, torch {library_version('torch')}"
    yield f"{len(os.sched_getaffinity(0))} cores, {available_bytes() / GIB:.1f} GiB of memory free"
    cards = ", ".join(f"{count} x {name}" for name, count in Counter(_gpus()).items())
    without = "none, so ranks run on the CPU, with stand-ins for the device"
    yield f"GPUs: {cards or find_gpus().problem or without}"


def _engines() -> Iterator[str]:
    from harness.engines.catalog import engine_class, engine_names, why_unavailable
    from harness.engines.versions import library_version
    from harness.run.imports import for_one_case

    names_by_state = defaultdict(list)
    for name in engine_names():
        try:
            engine = engine_class(name)
        except UsageError as error:
            names_by_state[str(error)].append(name)
            continue
        state = why_unavailable(engine) or _import_failure(for_one_case(engine.preload))
        version = f"{engine.library} {library_version(engine.library)}"
        if state and not why_unavailable(engine):
            state = f"{version} cannot be imported ({state}); try: {engine.install_command}"
        names_by_state[state or version].append(name)
    for state, names in names_by_state.items():
        yield f"{', '.join(names)}: {state}"


def _import_failure(modules: tuple[str, ...]) -> str | None:
    try:
        with ranks.settings.overridden(backend="nccl" if _gpus() else "gloo"):
            ranks.run_on_ranks(_sum_of_ranks, world_size=1, preload=modules, timeout=TIMEOUT)
    except ranks.PreloadFailed as error:
        return str(error).strip().splitlines()[-1]
    except Exception:  # the backends' section shows it
        pass
    return None


def _tools() -> Iterator[str]:
    from harness.engines.versions import library_version

    if importlib.util.find_spec("transformers"):
        yield f"transformers {library_version('transformers')}"
    else:
        yield "transformers: missing, so hf: and some models are too: pip install transformers"
    for title, program, purpose, package in (
        ("compiler", compiler(), "emulated GPUs and ColossalAI's CPU Adam need", "g++"),
        ("git", "git", "bisect --repo needs", "git"),
    ):
        missing = f"no {program}, which {purpose}: apt install {package}"
        yield f"{title}: {shutil.which(program) or missing}"
    for tool in cuda_tools():
        yield f"{tool.name}, for ColossalAI's Adam on a GPU: {tool.state}"


def _try_backend(backend: str) -> bool:
    try:
        with ranks.settings.overridden(backend=backend):
            sums = ranks.run_on_ranks(_sum_of_ranks, world_size=RANKS, timeout=TIMEOUT)
    except ranks.BackendUnavailable as error:
        print(f"  {backend}: not available: {error}")
        return False
    except Exception as error:
        variables = [name for name in os.environ if name.startswith(f"{backend.upper()}_")]
        hint = f" Try it without {', '.join(sorted(variables))}." if variables else ""
        print(f"  {backend}: the all-reduce FAILED.{hint}\n{without_our_frames(str(error))}")
        return False
    works = sums == [sum(range(1, RANKS + 1))] * RANKS
    shared = ", which share the GPU" if backend == "nccl" and len(_gpus()) < RANKS else ""
    outcome = "works" if works else f"is WRONG: 1 + 2 gave {sums}"
    print(f"  {backend}: an all-reduce on {RANKS} ranks{shared} {outcome}")
    return works


def _sum_of_ranks(env: "ranks.DistEnv") -> float:
    import torch

    value = torch.full((1,), env.rank + 1.0, device=env.device)
    torch.distributed.all_reduce(value)
    return value.item()


def _why_no_gpu() -> str:
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return "CUDA_VISIBLE_DEVICES is empty: unset it."
    if torch.version.cuda is None:
        return "This torch is built without CUDA: on a machine with GPUs, install a CUDA build."
    return f"torch sees no GPU: nvidia-smi must list one, and offer CUDA {torch.version.cuda}."
