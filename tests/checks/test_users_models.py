"""Models as users write them."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import planted_faults as faults
from harness import check
from harness.case import UsageError
from harness.judge.verdict import CannotJudge, Outcome
from harness.run.api import make_case
from harness.run.runner import run_case


def components(middle=nn.Tanh, samples=32, **loader_options):
    def build():
        return nn.Sequential(nn.Linear(5, 8), middle(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

    data = TensorDataset(torch.randn(samples, 5), torch.randint(3, (samples,)))
    loader = DataLoader(data, batch_size=4, **loader_options)
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]))
    return build, loader, loader, torch.optim.AdamW, criterion


def shuffled_by_a_worker():
    return components(shuffle=True, num_workers=1)


def with_dropout():
    return components(nn.Dropout)


def with_noise():
    return components(nn.RReLU)


def one_batch():
    return components(samples=4)


def four_batches():
    return components(samples=16)


def test_ranks_of_one_pipeline_draw_the_same_data_from_a_shuffled_loader():
    model = f"{__file__}:shuffled_by_a_worker"
    result = check(model, "fsdp2", options={"parallelism": "pp"}, accumulate=2)
    assert result.verdict.outcome is Outcome.AGREES


def test_dropout_is_turned_off_and_the_result_says_so():
    assert "dropout was turned off" in str(check(f"{__file__}:with_dropout", "ddp"))


def test_a_model_that_differs_from_itself_is_not_the_engines_fault():
    with pytest.raises(CannotJudge, match="differs from itself run to run"):
        check(f"{__file__}:with_noise", "ddp")


def test_a_builder_without_checkpoint_cannot_recompute():
    with pytest.raises(UsageError, match="no `checkpoint` argument"):
        check(f"{__file__}:four_batches", "ddp", recompute=True)


def test_one_batch_is_refused():
    with pytest.raises(UsageError, match="at least two batches"):
        check(f"{__file__}:one_batch", "ddp")


def test_a_short_loader_still_gives_ranks_different_data():
    case = make_case(f"{__file__}:four_batches", "ddp", {}, accumulate=4)
    assert run_case(case, faults.NeverReduces).verdict.outcome is Outcome.DIVERGES


class Peculiar(torch.nn.Sequential):
    def __init__(self, quirk, checkpoint):
        layers = torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 3)
        super().__init__(*layers)
        self.quirk, self.checkpoint = quirk, checkpoint
        self.register_buffer("calls", torch.tensor(0))
        if checkpoint and quirk == "renames":
            self[2] = checkpoint_wrapper(self[2])
        if checkpoint and quirk == "cannot recompute":
            raise NotImplementedError

    def forward(self, features):
        first, norm, last = self
        self.calls += self.quirk == "counts evaluations"
        hidden = first(features).tanh()
        if self.checkpoint and self.quirk == "reentrant norm":
            return last(torch.utils.checkpoint.checkpoint(norm, hidden, use_reentrant=True))
        output = last(norm(hidden))
        return output.tolist() if self.quirk == "predicts" and not self.training else output


def peculiar(quirk):
    draw = torch.Generator().manual_seed(0)
    batches = [(torch.randn(4, 5, generator=draw), torch.arange(4) % 3) for _ in range(16)]

    def build(checkpoint=False):
        return Peculiar(quirk, checkpoint)

    return build, batches, batches, torch.optim.AdamW, torch.nn.functional.cross_entropy


@pytest.mark.parametrize(
    ("quirk", "recompute"),
    [
        ("counts evaluations", False),
        ("predicts", False),
        ("cannot recompute", False),
        ("reentrant norm", True),
        ("renames", True),
    ],
)
def test_a_correct_models_quirk_raises_no_alarm(quirk, recompute, tmp_path):
    (tmp_path / "quirky.py").write_text(
        f"import runpy\ndef model(): return runpy.run_path({__file__!r})['peculiar']({quirk!r})"
    )
    result = check(f"{tmp_path / 'quirky.py'}:model", "ddp", recompute=recompute)
    assert result.verdict.outcome is Outcome.AGREES
