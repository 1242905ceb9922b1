"""Real engines, each with one fault planted in it."""

import itertools
from unittest import mock

import torch
import torch.distributed as dist

from harness.checks.reference import Baseline
from harness.engines.colossalai_zero import ColossalZero
from harness.engines.ddp import DDP
from harness.engines.fsdp2 import FSDP2


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class _AfterBackward(FSDP2):
    def accumulate(self, micro_batches):
        super().accumulate(micro_batches)
        self.spoil([local(p.grad) for p in self.model.parameters() if p.grad is not None])


class SumsInsteadOfAveraging(_AfterBackward):
    def spoil(self, shards):
        for shard in shards:
            shard.mul_(self.job.env.world_size)


class ScalesSlightlyWrong(_AfterBackward):
    def spoil(self, shards):
        factor = {"fp32": 1.0001, "fp16": 1.02, "bf16": 1.1}[self.job.case.precision]
        for shard in shards:
            shard.mul_(factor)


class LosesAShardsLastElement(_AfterBackward):
    def spoil(self, shards):
        if self.job.env.rank == 1:
            shards[0].view(-1)[-1] = 0


class HidesNonFiniteValues(_AfterBackward):
    def spoil(self, shards):
        for shard in shards:
            shard.nan_to_num_(0.0, 0.0, 0.0)


class DropsAMicroBatch(FSDP2):
    def accumulate(self, micro_batches):
        super().accumulate(micro_batches[:1])
        self.optimizer.zero_grad()
        super().accumulate(micro_batches[1:])


class LosesARank(DDP):
    def accumulate(self, micro_batches):
        if self.job.env.rank == 1:
            for parameter in self.model.parameters():
                parameter.register_hook(torch.zeros_like)
        super().accumulate(micro_batches)


class KeepsARunningMean(FSDP2):
    def accumulate(self, micro_batches):
        for batch in micro_batches:
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= 2
            super().accumulate([batch])


class ReducesInBf16(_AfterBackward):
    def spoil(self, shards):
        for shard in shards:
            shard.copy_(shard.bfloat16())


class LosesAShard(_AfterBackward):
    def spoil(self, shards):
        if self.job.env.rank == 1:
            shards[0].zero_()


class NeverClears(FSDP2):
    def step(self, micro_batches):
        self.optimizer.zero_grad = lambda: None
        return super().step(micro_batches)


class NeverClips(FSDP2):
    def clip(self, max_norm):
        return super().clip(1e30)


class NeverSteps(FSDP2):
    def accumulate(self, micro_batches):
        super().accumulate(micro_batches)
        self.optimizer.zero_grad()


class LosesWeightDecay(FSDP2):
    def step(self, micro_batches):
        self.optimizer.param_groups[0]["weight_decay"] = 0.0
        return super().step(micro_batches)


class LosesAParameter(FSDP2):
    def masters(self):
        return dict(list(super().masters().items())[1:])


class LoadsNoMoments(FSDP2):
    def load(self, directory):
        super().load(directory)
        for state in self.optimizer.state.values():
            state["exp_avg"].zero_()


class LoadsAnotherRate(FSDP2):
    def load(self, directory):
        super().load(directory)
        self.optimizer.param_groups[0]["lr"] *= 1.001


class LoadsAnotherRateOnce(FSDP2):
    """As a race would: the check's second attempt finds nothing."""

    loads = itertools.count()

    def load(self, directory):
        super().load(directory)
        if next(self.loads) == 0:
            self.optimizer.param_groups[0]["lr"] *= 1.001


class SavingStepsTheSchedule(FSDP2):
    def save(self, directory):
        super().save(directory)
        self.scheduler.step()


class SavingChangesTheRate(FSDP2):
    """The file gets the new rate too, so the run that saved and the resumed one stay together."""

    def save(self, directory):
        self.optimizer.param_groups[0]["lr"] *= 1.001
        super().save(directory)


class NeverReduces(DDP):
    def accumulate(self, micro_batches):
        with self.no_sync():
            super().accumulate(micro_batches)


class StepsUnusedParameters(DDP):
    def accumulate(self, micro_batches):
        super().accumulate(micro_batches)
        for parameter in self.model.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class DecaysFrozenWeights(DDP):
    def step(self, micro_batches):
        norm = super().step(micro_batches)
        next(p for p in self.model.parameters() if not p.requires_grad).mul_(0.9999)
        return norm


class RunsBatchNormTwice(DDP):
    def step(self, micro_batches):
        with torch.no_grad():
            self.job.model(micro_batches[0].data)
        return super().step(micro_batches)


class ZeroesAConstantBuffer(DDP):
    def __init__(self, job):
        next(job.model.buffers()).zero_()
        super().__init__(job)


class SavesUnderAPrefix(DDP):
    def read_checkpoint(self, directory):
        checkpoint = super().read_checkpoint(directory)
        for name in list(checkpoint.model):
            checkpoint.model[f"module.{name}"] = checkpoint.model.pop(name)
        return checkpoint


class NeverBacksOff(DDP):
    def step(self, micro_batches):
        self.scaler.set_backoff_factor(1.0)
        return super().step(micro_batches)


class OverlooksOverflow(ColossalZero):
    def step(self, micro_batches):
        self.optimizer.mixed_precision_mixin.check_local_overflow = lambda: False
        return super().step(micro_batches)


class LeavesAStaleCopy(ColossalZero):
    def step(self, micro_batches):
        weight = next(self.job.model.parameters())
        stale = weight.detach().clone()
        norm = super().step(micro_batches)
        if dist.get_rank() == 1:
            weight.data.copy_(stale)
        return norm


class WithABrokenBaseline(DDP):
    """The engine and the baseline beside it both sum where they should average."""

    def __init__(self, job):
        super().__init__(job)
        self.model.register_comm_hook(None, _sum)
        self._patch = mock.patch.object(Baseline, "wrap", _wrap_summing)
        self._patch.start()

    def close(self):
        self._patch.stop()


def _wrap_summing(baseline, module):
    ddp = torch.nn.parallel.DistributedDataParallel(module)
    ddp.register_comm_hook(None, _sum)
    return ddp


def _sum(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])
