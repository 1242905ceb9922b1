"""Real engines, each with one fault in its initialisation, its dropout or its dtypes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.engines.protocol import Engine, Job
from harness.engines.torch.drivers.ddp import DDP
from harness.engines.torch.drivers.fsdp2 import FSDP2
from harness.judge.slices import local
from harness.workload.objective import Batch


class SeedsAllRanksAlike(DDP):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        torch.manual_seed(1)


class RewindsTheGenerator(DDP):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        with torch.random.fork_rng():
            return super().step(micro_batches)


class ForgetsTheGenerator(DDP):
    def load_generator(self, directory: Path) -> None:
        pass


class LeavesADropoutOut(DDP):
    def __init__(self, job: Job) -> None:
        job.model.get_submodule("transformer.drop").p = 0.0  # type: ignore[assignment]
        super().__init__(job)


class DropsOutInEvaluation(DDP):
    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with torch.no_grad():
            self.job.objective(self.model, micro_batches[0])
        return True


class SeedsTensorParallelRanksApart(FSDP2):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        torch.manual_seed(job.env.rank)


class _OnMeta(FSDP2):
    @classmethod
    def needs_gpu(cls, case: Any) -> bool:
        return False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        with torch.no_grad():
            self.spoil()

    def spoil(self) -> None:
        """On a CPU, DTensor draws each shard with the same numbers."""


class DrawsShardsAlike(_OnMeta):
    pass


class DrawsTooWidely(_OnMeta):
    def spoil(self) -> None:
        torch.manual_seed(self.job.env.rank)
        for name, parameter in self.model.named_parameters():
            self.job.draw(name, local(parameter))
        local(next(self.model.parameters())).mul_(2)


class LeavesALayerEmpty(_OnMeta):
    def spoil(self) -> None:
        local(self.model.lm_head.weight).zero_()


class WipesTheBuffers(_OnMeta):
    def spoil(self) -> None:
        for buffer in self.model.buffers():
            buffer.zero_()


class PartsTheTie(FSDP2):
    def __init__(self, job: Job) -> None:
        head: Any = job.model.get_submodule("lm_head")
        head.weight = nn.Parameter(head.weight.detach().clone())
        super().__init__(job)


class RoundsTheAdapters(DDP):
    def __init__(self, job: Job) -> None:
        job.model.bfloat16()
        super().__init__(job)


class Fault(NamedTuple):
    engine: type[Engine]
    quantity: str  # in which it must show
    model: str
    settings: Mapping[str, Any]


_RATES = ("embd_pdrop=0.1", "attn_pdrop=0.2", "resid_pdrop=0.3")
_DROPOUT = {"dropout": True, "model_config": _RATES}
FAULTS = [
    Fault(SeedsAllRanksAlike, "data-parallel dropout", "gpt2", _DROPOUT),
    Fault(RewindsTheGenerator, "repeated dropout", "gpt2", _DROPOUT),
    Fault(ForgetsTheGenerator, "resumed dropout", "gpt2", _DROPOUT | {"check": "checkpoint"}),
    Fault(LeavesADropoutOut, "dropout rates", "gpt2", _DROPOUT),
    Fault(DropsOutInEvaluation, "dropout rates", "gpt2", _DROPOUT),
    Fault(
        SeedsTensorParallelRanksApart,
        "replicated dropout",
        "gpt2",
        _DROPOUT | {"options": {"parallelism": "tp"}},
    ),
    Fault(DrawsShardsAlike, "initial weights", "llama", {"init": "lazy"}),
    Fault(DrawsTooWidely, "initial weights", "llama", {"init": "lazy"}),
    Fault(LeavesALayerEmpty, "initial weights", "llama", {"init": "lazy_loaded"}),
    Fault(WipesTheBuffers, "initial buffers", "llama", {"init": "lazy_loaded"}),
    Fault(PartsTheTie, "gradient", "gpt2", {"init": "lazy_loaded"}),
    Fault(RoundsTheAdapters, "dtype", "lora_bf16", {}),
]
