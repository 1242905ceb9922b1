"""Replicas, working weights and the samples of each rank."""

import pytest
import torch
from made_up_runs import STORE, drawn, forward, judged, parts, rank, recording, shard

from harness.checkers.distinct_samples import DistinctSamples
from harness.checkers.replicas import Replicas
from harness.checkers.working_weights import WorkingWeights
from harness.events import log
from harness.events.records import Optimizer, StateRead
from harness.events.tensors import Keep
from harness.judge.trace import Trace
from harness.run.judging import verdict_of_traces
from harness.topology import Groups

W, G = drawn(100, 100), drawn(100, 100, seed=1)
RIGHT = {"before": {"w": W}, "gradients": {"w": G}, "after": {"w": W - G}}


def test_equal_replicas_are_compared_and_pass():
    result = judged(Replicas, recording([rank(**RIGHT), rank(**RIGHT)]))
    assert result.passes
    assert result.comparisons == 3


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"before": {"w": W + 1}, "after": {"w": W}}, "replica_starts_otherwise"),
        ({"gradients": {"w": G * 2}, "after": {"w": W}}, "replica_has_other_gradient"),
        ({"after": {"w": (W - G).nextafter(W)}}, "replica_steps_otherwise"),
    ],
)
def test_the_first_thing_in_which_a_replica_differs_is_named(wrong, cause):
    result = judged(Replicas, recording([rank(**RIGHT), rank(**RIGHT), rank(**RIGHT | wrong)]))
    assert result.faults == [("replicas", 1, cause)]
    assert result.first.ranks == (2,)


def test_a_frozen_weight_that_differs():
    ranks = [rank({"w": W}, working={"w": W, "frozen": drawn(3, seed=r)}) for r in range(2)]
    assert judged(Replicas, recording(ranks)).first.tensors == ("frozen",)


def test_a_step_that_only_one_rank_skips():
    run = recording([rank({"w": W}), rank({"w": W}, is_skipped=True)])
    assert judged(Replicas, run).faults == [("replicas", 1, "skipped_on_some_ranks")]


@pytest.mark.parametrize(("groups", "passes"), [(Groups(tensor=(0, 1)), True), (Groups(), False)])
def test_only_tensor_parallel_ranks_may_round_otherwise(groups, passes):
    gradients = [G, G * (1 + 2**-22)]
    ranks = [rank({"w": W}, gradients={"w": g}, process={"groups": groups}) for g in gradients]
    assert judged(Replicas, recording(ranks)).passes == passes


def test_an_optimizer_may_average_the_gradients_itself():
    optimizer = Optimizer(number=0, name="Averaging")
    ranks = [rank(**RIGHT | {"gradients": {"w": G * r}}, optimizer=optimizer) for r in (0, 2)]
    run = recording(ranks)
    assert judged(Replicas, run).passes
    assert run.steps[0].gradient("w").total == pytest.approx(G.double().sum().item())


def test_check_feeds_the_same_checker_with_digests():
    traces = [Trace(number) for number in range(3)]
    for trace, value in zip(traces, [1.0, 1.0, 1.0 + 2**-23], strict=True):
        weights = parts({"w": torch.tensor(value)}, Keep.DIGEST)
        event = StateRead(rank=trace.rank, step=1, situation="training", weights=weights)
        trace.events.append(log.encode(event))
    (finding,) = verdict_of_traces(traces).findings
    assert (finding.quantity, finding.ranks) == ("replicas", (2,))
    assert finding.cause == "masters not the same as on rank 0"
    assert not verdict_of_traces([Trace(0, events=traces[0].events)]).findings


@pytest.mark.parametrize("keep", [Keep.VALUES, Keep.SKETCH])
@pytest.mark.parametrize("is_stale", [False, True])
def test_working_weights_must_be_the_sharded_masters_rounded(keep, is_stale):
    used = (W + 0.1 * G if is_stale else W).bfloat16()
    began = {"working": [{"w": STORE.add(used, keep)}]}
    result = judged(
        WorkingWeights, recording([rank({"w": shard(W, r)}, began=began) for r in (0, 1)])
    )
    assert result.faults == ([("working weights", 1, "stale_working_weights")] if is_stale else [])
    assert result.comparisons
    if is_stale:
        assert result.first.error == pytest.approx(0.1 * G.norm().item(), rel=0.15)


def test_a_trial_pass_before_the_weights_were_loaded_is_no_fault():
    began = {"working": [parts({"w": G}), parts({"w": W})]}
    assert judged(WorkingWeights, recording(rank({"w": W}, began=began))).passes


def reading(*rows_by_step, process=None):
    steps = [
        [rank({"w": G[0]}, passes=[forward(row)], process=process) for row in rows]
        for rows in rows_by_step
    ]
    return recording(*steps)


def test_ranks_that_go_on_reading_the_same_samples():
    result = judged(DistinctSamples, reading((0, 1), (2, 2), (3, 3)))
    assert result.faults == [("samples", 2, "ranks_read_the_same")]


def test_the_same_samples_once_may_be_chance():
    assert judged(DistinctSamples, reading((0, 1), (2, 2), (3, 4), (5, 5))).passes


def test_tensor_parallel_ranks_read_the_same_samples():
    result = judged(
        DistinctSamples, reading((0, 0), (1, 1), process={"groups": Groups(tensor=(0, 1))})
    )
    assert result.passes
    assert not result.unjudged
