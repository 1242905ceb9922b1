"""Real engines, each with one fault planted in it."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.engines.colossalai.drivers.zero import ColossalZero
from harness.engines.protocol import Checkpoint, Job
from harness.engines.torch.drivers.ddp import DDP
from harness.engines.torch.drivers.fsdp2 import FSDP2
from harness.workload.objective import Batch


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class _AfterBackward(FSDP2):
    @abstractmethod
    def spoil(self, shards: list[Tensor]) -> None: ...

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        super().accumulate(micro_batches)
        self.spoil([local(p.grad) for p in self.model.parameters() if p.grad is not None])


class SumsInsteadOfAveraging(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        for shard in shards:
            shard.mul_(self.job.env.world_size)


class ScalesSlightlyWrong(_AfterBackward):
    errors = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.1}

    def spoil(self, shards: list[Tensor]) -> None:
        for shard in shards:
            shard.mul_(1 + self.errors[self.job.case.precision])


class ScalesHalfAsWrong(ScalesSlightlyWrong):
    errors = {precision: error / 2 for precision, error in ScalesSlightlyWrong.errors.items()}


class ScalesATenthAsWrong(ScalesSlightlyWrong):
    errors = {precision: error / 10 for precision, error in ScalesSlightlyWrong.errors.items()}


class LosesAShardsLastElement(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        if self.job.env.rank == 1:
            shards[-1].view(-1)[-1:] = 0


class HidesNonFiniteValues(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        for shard in shards:
            shard.nan_to_num_(0.0, 0.0, 0.0)


class DropsAMicroBatch(FSDP2):
    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        super().accumulate(micro_batches[:1])
        self.optimizer.zero_grad()
        super().accumulate(micro_batches[1:])


class LosesARank(DDP):
    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        if self.job.env.rank == 1:
            for parameter in trainable(self.model):
                parameter.register_hook(torch.zeros_like)
        super().accumulate(micro_batches)


class KeepsARunningMean(FSDP2):
    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        for batch in micro_batches:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= 2
            super().accumulate([batch])


class ReducesInBf16(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        for shard in shards:
            shard.copy_(shard.bfloat16())


class LosesAShard(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        if self.job.env.rank == 1:
            max(shards, key=Tensor.numel).zero_()


class NeverClears(FSDP2):
    def zero_grad(self) -> None:
        pass


class NeverClips(FSDP2):
    def clip(self, max_norm: float) -> Tensor:
        return super().clip(1e30)


class NeverSteps(FSDP2):
    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        super().accumulate(micro_batches)
        self.optimizer.zero_grad()


class LosesWeightDecay(FSDP2):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.optimizer.param_groups[0]["weight_decay"] = 0.0
        return super().step(micro_batches)


class LosesAParameter(FSDP2):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        masters = self.reader.masters
        vars(self.reader).update(masters=lambda: dict(list(masters().items())[1:]))


class LoadsNoMoments(FSDP2):
    def load(self, directory: Path) -> None:
        super().load(directory)
        for state in self.optimizer.state.values():
            state["exp_avg"].zero_()


class LoadsAnotherRate(FSDP2):
    def load(self, directory: Path) -> None:
        super().load(directory)
        self.optimizer.param_groups[0]["lr"] *= 1.001


class LoadsAnotherRateOnce(FSDP2):
    """As a race would: the check's second attempt finds nothing."""

    loads = itertools.count()

    def load(self, directory: Path) -> None:
        super().load(directory)
        if next(self.loads) == 0:
            self.optimizer.param_groups[0]["lr"] *= 1.001


class SavingStepsTheSchedule(FSDP2):
    def save(self, directory: Path) -> None:
        super().save(directory)
        self.scheduler.step()


class SavingChangesTheRate(FSDP2):
    """The file gets the new rate too, so the run that saved and the resumed one stay together."""

    def save(self, directory: Path) -> None:
        self.optimizer.param_groups[0]["lr"] *= 1.001
        super().save(directory)


class NeverReduces(DDP):
    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        with self.no_sync():
            super().accumulate(micro_batches)


class StepsUnusedParameters(DDP):
    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        super().accumulate(micro_batches)
        for parameter in self.model.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class DecaysFrozenWeights(DDP):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        norm = super().step(micro_batches)
        next(p for p in self.model.parameters() if not p.requires_grad).mul_(0.9999)
        return norm


class RunsBatchNormTwice(DDP):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        with torch.no_grad():
            self.job.model(micro_batches[0].data)
        return super().step(micro_batches)


class ZeroesAConstantBuffer(DDP):
    def __init__(self, job: Job) -> None:
        next(job.model.buffers()).zero_()
        super().__init__(job)


class SavesUnderAPrefix(DDP):
    def read_checkpoint(self, directory: Path) -> Checkpoint:
        checkpoint = super().read_checkpoint(directory)
        for name in list(checkpoint.model):
            checkpoint.model[f"module.{name}"] = checkpoint.model.pop(name)
        return checkpoint


class NeverBacksOff(DDP):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.scaler.set_backoff_factor(1.0)
        return super().step(micro_batches)


class OverlooksOverflow(ColossalZero):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self.optimizer.mixed_precision_mixin.check_local_overflow = lambda: False
        return super().step(micro_batches)


class LeavesAStaleCopy(ColossalZero):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        weight = trainable(self.job.model)[-1]
        stale = weight.detach().clone()
        norm = super().step(micro_batches)
        if dist.get_rank() == 1:
            weight.data.copy_(stale)
        return norm


class EvaluatesInTrainingMode(DDP):
    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        with torch.no_grad(), self.autocast():
            self.job.objective(self.model, micro_batches[0])
        return True


class EvaluationLeavesAGradient(DDP):
    def evaluate(self, micro_batches: Sequence[Batch]) -> bool:
        self.accumulate(micro_batches)
        return True


class ReadsItsPadding(_AfterBackward):
    """Unwritten memory is mostly zero, or so small that adding it would not show."""

    def spoil(self, shards: list[Tensor]) -> None:
        shards[-1].add_(torch.empty_like(shards[-1]), alpha=2**-100)


class ReadsAResizedBuffer(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        buffer = torch.zeros_like(shards[-1])
        for size in (0, buffer.nbytes):
            buffer.untyped_storage().resize_(size)
        shards[-1].add_(buffer, alpha=2**-100)


class OverlooksAShardsLastElement(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        for shard in shards:
            shard.view(-1)[-1:].nan_to_num_(0.0, 0.0, 0.0)


class OverlooksAShardsFirstElement(_AfterBackward):
    def spoil(self, shards: list[Tensor]) -> None:
        for shard in shards:
            shard.view(-1)[:1].nan_to_num_(0.0, 0.0, 0.0)


class KeepsAnUnusedLayersGradient(DDP):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._last: dict[Tensor, Tensor] = {}

    def accumulate(self, micro_batches: Sequence[Batch]) -> None:
        super().accumulate(micro_batches)
        for parameter in self.model.parameters():
            if parameter.grad is None:
                parameter.grad = self._last.get(parameter)
            else:
                self._last[parameter] = parameter.grad.clone()


class SavesTheScaleBeforeBackOff(DDP):
    def step(self, micro_batches: Sequence[Batch]) -> float | None:
        self._scale_before = self.reader.loss_scale()
        return super().step(micro_batches)

    def loop_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().loop_state()
        state["scaler"]["scale"] = max(self._scale_before, self.reader.loss_scale())
        return state


class LoadsOnlyMissingState(DDP):
    def load(self, directory: Path) -> None:
        present = dict(self.optimizer.state)
        super().load(directory)
        self.optimizer.state.update(present)


class ReshardsMomentsAsZeros(FSDP2):
    def load(self, directory: Path) -> None:
        super().load(directory)
        if self.job.reshards and self.job.env.rank == 1:
            for state in self.optimizer.state.values():
                local(state["exp_avg_sq"]).zero_()


class ForgetsPlainTorchsSteps(FSDP2):
    def load_plain(self, file: Path) -> None:
        super().load_plain(file)
        for state in self.optimizer.state.values():
            state["step"].zero_()


class LoadsWeightsWithoutMasters(ColossalZero):
    def load_weights(self, directory: Path) -> None:
        masters = self.reader.set_aside()["masters"]
        super().load_weights(directory)
        self.reader.put_back("masters", masters)
