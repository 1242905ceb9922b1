"""A baseline is given the command's samples and noise, where no DataLoader's indices steer them."""

import shutil
from pathlib import Path

import pytest
import torch

from harness.events.records import Kept
from harness.events.tensors import Keep, TensorStore
from harness.judge.verdict import Outcome
from harness.scripts.api import run_comparison
from harness.scripts.comparison import Comparison
from harness.scripts.folder import Plan, RunFolder
from harness.scripts.given_samples import GivenSamples, Piece, Portion
from harness.scripts.watching.giving import Giving
from harness.scripts.watching.sample_values import Use

FEEDING = Path(__file__).parents[2] / "suites/script_layouts/feeding.py"


@pytest.fixture
def judge(warm_start):
    shutil.copy(FEEDING, "feeding.py")

    def run(both, flags):
        baseline = f"python feeding.py {both}"
        command = f"{baseline} --first-file 1 {flags}"
        return run_comparison(Comparison(command=command, baseline=baseline, steps=2))

    return run


@pytest.mark.parametrize(
    ("both", "given"),
    [
        ("files --noise embeddings --recompute", "inputs and targets, and the random numbers"),
        ("stream --noise diffusion", "batches, and the random numbers"),
    ],
)
def test_other_samples_and_noise_in_other_micro_batches_agree(judge, both, given):
    verdict = judge(both, "--accumulate 2").verdict
    assert verdict.outcome is Outcome.AGREES, verdict
    assert verdict.notes[0].endswith(given)


def test_a_count_of_the_baselines_own_tokens_is_not_blamed_on_the_command(judge):
    verdict = judge("files --count-early", "").verdict
    assert verdict.outcome is Outcome.CANNOT_JUDGE
    assert "something of its own samples" in verdict.doubts[0]


@pytest.fixture
def give(tmp_path):
    """Has a tensor of a micro-batch of 4 rows replaced by those of two micro-batches of 2."""
    folder = RunFolder(tmp_path / "kept")
    folder.create(Plan(steps=1, most_attempts=1))
    store = TensorStore(folder.tensors)

    def run(tensor, first, second, place="loss.py:1 f#0", kind="tensor", mask=None):
        pieces = []
        for values in (first, second):
            kept = [Kept(kind, 0, place, store.add(values, Keep.VALUES), meets_graph=True)]
            pieces.append(Piece(kept, row_count=2, rows=[0, 1]))
        table = GivenSamples(frozenset({kind}), micro_batches={0: {1: {0: Portion(pieces, 4)}}})
        giving = Giving(Path(table.write_to(folder, "table")), step=lambda: 1)
        if mask is not None:
            giving.use(Use("batch", 0, "attention_mask#0"), mask, is_replaced=False)
        given = giving.use(Use(kind, 0, place), tensor, is_replaced=False)
        return None if given is None else given.tolist(), giving.end_step()[1]

    return run


def test_flattened_labels_are_joined_by_their_rows(give):
    given, report = give(torch.zeros(12).long(), torch.arange(1, 7), torch.arange(7, 13))
    assert given == list(range(1, 13))
    assert (report.missed, report.is_guessed) == ("", False)


def test_labels_that_count_the_rows_go_on_counting(give):
    counting = torch.arange(2)
    assert give(torch.arange(4), counting, counting)[0] == [0, 1, 2, 3]


def test_class_weights_are_left_alone(give):
    weights = torch.rand(6)
    given, report = give(weights, weights, weights)
    assert (given, report.missed) == (None, "")


def test_a_tensor_without_rows_that_differs_is_reported(give):
    given, report = give(torch.zeros(3), torch.ones(3), torch.full((3,), 2.0))
    assert (given, report.missed) == (None, "the command's tensor for loss.py:1 f")


@pytest.mark.parametrize(
    ("mask", "short", "is_guessed"),
    [([[1, 0]], [5, -100], False), ([[0, 1]], [-100, 5], False), (None, [5, -100], True)],
)
def test_labels_are_padded_on_the_side_that_the_mask_shows(give, mask, short, is_guessed):
    tensors = torch.zeros(4, 3).long(), torch.full((2, 1), 5), torch.full((2, 2), 6)
    given, report = give(*tensors, place="labels#0", mask=mask and torch.tensor(mask))
    assert (given, report.is_guessed) == ([short, short, [6, 6], [6, 6]], is_guessed)
