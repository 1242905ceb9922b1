import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.judge.decide import decide
from harness.judge.holders import Holders
from harness.judge.merging import merged
from harness.judge.slices import Region
from harness.judge.snapshot import ParameterLayout, misshapen, uncovered
from harness.judge.tensors import Gap, distance, exact, fit
from harness.judge.trace import Figure, Moment, Trace

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3)


def even_ranges(size, parts):
    """As engines cut: the last ones reach into padding."""
    share = -(-size // parts)
    return [range(part * share, (part + 1) * share) for part in range(parts)]


@quick
@given(shape=shapes, data=st.data(), flat_parts=st.integers(1, 3))
def test_slices_of_boxes_make_up_the_whole_once(shape, data, flat_parts):
    whole = torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)
    cuts = [even_ranges(size, data.draw(st.integers(1, 3))) for size in shape]
    rebuilt, elements = torch.zeros(shape), 0
    for ranges in itertools.product(*cuts):
        box = Region.box(shape, {dimension: [kept] for dimension, kept in enumerate(ranges)})
        assert torch.equal(
            box.of(whole), whole[tuple(slice(r.start, r.stop) for r in ranges)].flatten()
        )
        for span in even_ranges(box.size, flat_parts) if box.size else ():
            region = box.part(span.start, len(span))
            region.put(rebuilt, region.of(whole))
            elements += region.size
    assert torch.equal(rebuilt, whole)
    assert elements == whole.numel()


@quick
@given(seed=st.integers(0, 99), cut=st.integers(1, 8), spoiled=st.integers(1, 9))
def test_the_figures_of_slices_add_up_to_that_of_the_whole(seed, cut, spoiled):
    truth, noise = torch.randn(2, 9, generator=torch.Generator().manual_seed(seed)).double()
    actual = torch.cat([3 * truth[:spoiled] + noise[:spoiled], truth[spoiled:]])
    halves = [(actual[:cut], truth[:cut]), (actual[cut:], truth[cut:])]
    figure = merged([exact("q", {"w": a}, {"w": t}, partial={"w": 0})[0] for a, t in halves])
    assert figure.error == pytest.approx(distance(actual, truth))
    assert figure.fit == pytest.approx(fit(actual, truth))
    gap = Gap(*map(sum, zip(*(Gap.of(*half) for half in halves), strict=True)))
    assert gap.distance(0.5, 2.0) == pytest.approx(distance(0.5 * actual, 2.0 * truth))


def verdict_of(*errors_and_replicas):
    figures = (Figure("gradient", "w", e, noise=1.0, replica=r) for e, r in errors_and_replicas)
    return decide(
        [
            Trace(rank, [(Moment(1, "training"), [figure])], required={("gradient", "w")})
            for rank, figure in enumerate(figures)
        ]
    )


def test_slices_share_one_bound_and_replicas_have_one_each():
    assert verdict_of((3.0, 0), (3.0, 0)).findings[0].error == pytest.approx(18**0.5)
    assert not verdict_of((3.0, 0), (3.0, 1)).findings


def test_a_finding_names_the_ranks_whose_slices_are_wrong():
    assert verdict_of((0.1, 0), (9.0, 0), (0.1, 0)).findings[0].ranks == (1,)


@pytest.mark.parametrize(
    ("regions", "fault"),
    [
        ([Region.whole((2, 3)).part(0, 3), Region.whole((2, 3)).part(4, 2)], "1 of 6 elements"),
        ([Region.whole((2, 3)).part(0, 4), Region.whole((2, 3)).part(3, 3)], "overlap"),
        ([Region.whole((2, 3)).part(0, 3), Region.whole((2, 3)).part(2, 3)], "1 of 6 elements"),
        ([Region.whole((3, 2))], "has the shape (3, 2)"),
    ],
)
def test_slices_that_do_not_make_up_a_parameter_are_a_fault(regions, fault):
    layout = ParameterLayout.of(torch.nn.Linear(3, 2, bias=False))
    holders = Holders(0, [{"weight": region} for region in regions])
    causes = dict([*misshapen(holders, layout), *uncovered(holders, layout)])
    assert fault in str(causes["weight"])
