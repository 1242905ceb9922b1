from unittest import mock

import torch
import torch.distributed as dist

from harness.engines.torch.drivers.ddp import DDP
from harness.judge.verdict import Outcome
from harness.reference.baseline import Baseline
from harness.run.api import make_case
from harness.run.runner import run_case


class WithABrokenBaseline(DDP):
    """The engine and the baseline beside it both sum where they should average."""

    def __init__(self, job):
        super().__init__(job)
        self.model.register_comm_hook(None, _sum)
        self._patch = mock.patch.object(Baseline, "wrap", _wrap_summing)
        self._patch.start()

    def close(self):
        self._patch.stop()


def _wrap_summing(baseline, module, group):
    ddp = torch.nn.parallel.DistributedDataParallel(module)
    ddp.register_comm_hook(None, _sum)
    return ddp


def _sum(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


def test_a_broken_baseline_does_not_widen_the_noise():
    result = run_case(make_case("simple_net", "ddp", {}), WithABrokenBaseline)
    assert result.verdict.outcome is Outcome.CANNOT_JUDGE
    assert "DDP baseline" in result.verdict.doubts[0]
