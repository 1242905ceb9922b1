"""The log's format, and the sketches that stand for large tensors."""

import pickle
import struct

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_runs import drawn, forward, rank

from harness.events import log, sketch
from harness.events.recording import read_events
from harness.events.records import Update
from harness.events.tensors import Keep, TensorStore
from harness.judge.slices import Region, Slice
from harness.judge.trace import Fit

SHAPE = (300, 500)


def test_events_come_back_as_they_were_written(tmp_path):
    weights = {"w": drawn(3, 2).bfloat16()}
    updates = {"w": Update(error=float("inf"), allowance=0.0, noise=0.0, fit=Fit(1.0, 2.0))}
    events = rank(weights, gradients=weights, passes=[forward(1, 2)], updates=updates)
    log.LogWriter(tmp_path).append(*events)
    assert tuple(read_events(tmp_path)) == events
    (file,) = tmp_path.iterdir()
    assert file.stat().st_mode & 0o077 == 0


def test_a_reader_follows_several_writers_and_waits_for_a_whole_frame(tmp_path):
    reader = log.LogReader(tmp_path)
    for number in (0, 1):
        log.LogWriter(tmp_path).append(log.Stopped(number, 2, 1, "train.py"))
    assert {entry.summary.rank for entry in reader.read_new()} == {0, 1}
    frame = log.encode(log.Stopped(7, 2, 1, "train.py"))
    whole = struct.pack("<Q", len(frame)) + frame
    seen = []
    with next(tmp_path.iterdir()).open("ab", buffering=0) as file:
        for piece in (whole[:3], whole[3:-1], whole[-1:]):
            file.write(piece)
            seen.append([entry.summary.rank for entry in reader.read_new()])
    assert seen == [[], [], [7]]


@pytest.mark.parametrize(
    ("first_frame", "error"),
    [
        (msgspec.msgpack.encode({"format": log.FORMAT + 1}), log.UnknownFormat),
        (pickle.dumps({"format": log.FORMAT}), msgspec.DecodeError),
    ],
)
def test_another_format_is_refused(tmp_path, first_frame, error):
    (tmp_path / "a.events").write_bytes(struct.pack("<Q", len(first_frame)) + first_frame)
    with pytest.raises(error):
        list(read_events(tmp_path))


def test_replicas_share_one_file(tmp_path):
    first, second = (TensorStore(tmp_path).add(drawn(*SHAPE), Keep.VALUES) for _ in range(2))
    assert (first, len(list(tmp_path.iterdir()))) == (second, 1)
    assert torch.equal(TensorStore(tmp_path).whole([first]), drawn(*SHAPE))


def test_a_sketch_takes_a_thirtieth_of_the_room(tmp_path):
    part = TensorStore(tmp_path).add(drawn(*SHAPE), Keep.SKETCH)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 4 * 300 * 500 / 30
    with pytest.raises(LookupError):
        TensorStore(tmp_path).values(part)


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.integers(1, 299), st.integers(1, 499), st.sampled_from(["flat", "rows", "columns"]))
def test_sketches_and_projections_of_slices_add_up_to_those_of_the_whole(row, column, cut):
    whole, tensor, store = Region.whole(SHAPE), drawn(*SHAPE), TensorStore()
    regions = {
        "flat": [whole.part(0, row * column), whole.part(row * column, whole.size)],
        "rows": [Region.box(SHAPE, {0: [kept]}) for kept in (range(row), range(row, 300))],
        "columns": [Region.box(SHAPE, {1: [kept]}) for kept in (range(column), range(column, 500))],
    }[cut]
    slices = [Slice(region, region.of(tensor)) for region in regions]
    joined = store.sketch([store.add(held, Keep.SKETCH) for held in slices])
    torch.testing.assert_close(joined, store.sketch([store.add(tensor, Keep.SKETCH)]))
    projections = [sketch.projection_of(held.region, held.values) for held in slices]
    assert sum(projections) == pytest.approx(sketch.projection_of(whole, tensor.view(-1)))


@pytest.mark.parametrize(
    ("where", "tolerance"),
    [
        ((17, 3), 1e-6),
        ((17, slice(100, 227)), 1e-6),
        ((slice(None), 3), 0.1),
        ((slice(10, 20), slice(None)), 0.2),
        ((slice(None), slice(None)), 0.03),
    ],
)
@pytest.mark.parametrize("error", [torch.ones(SHAPE), drawn(*SHAPE)])
def test_a_sketch_keeps_the_size_of_an_error_of_any_form(error, where, tolerance):
    confined = torch.zeros(SHAPE)
    confined[where] = error[where]
    sketched = sketch.sketch_of(Region.whole(SHAPE), confined.view(-1))
    assert sketched.norm().item() == pytest.approx(confined.norm().item(), rel=tolerance)
