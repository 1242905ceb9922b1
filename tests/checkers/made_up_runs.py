"""Builds the events of a run in memory, and feeds them to one checker."""

import contextlib
from types import SimpleNamespace

import torch
from msgspec.structs import replace

from harness.checkers.base import Context, Doubt
from harness.checkers.feeding import run_checkers, verdict_of
from harness.events import log
from harness.events.recording import Recording
from harness.events.records import (
    ForwardPass,
    Optimizer,
    OptimizerStepped,
    ParamGroup,
    Process,
    StateEntry,
    StepBegan,
)
from harness.events.samples import samples_of
from harness.events.sketch import projection_of
from harness.events.tensors import Keep, TensorStore, digest_of
from harness.judge.slices import Region, Slice

STORE = TensorStore()
SGD = Optimizer(number=0, name="SGD", torch_class="SGD")


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def shard(tensor, rank, ranks=2):
    """An even part of the flattened tensor."""
    size = -(-tensor.numel() // ranks)
    region = Region.whole(tensor.shape).part(rank * size, size)
    return Slice(region, region.of(tensor))


def parts(tensors, keep=Keep.VALUES):
    return {name: STORE.add(tensor, keep) for name, tensor in tensors.items()}


def forward(*rows, **fields):
    """A pass over the samples with these numbers."""
    tokens = torch.tensor([[row, row + 1000] for row in rows])
    return ForwardPass(digest=digest_of(tokens), samples=samples_of([("", tokens)]), **fields)


def rank(
    before,
    *,
    gradients=None,
    after=None,
    working=None,
    passes=(),
    state=None,
    state_after=None,
    settings=None,
    optimizer=SGD,
    process=None,
    began=None,
    **stepped,
):
    """What one rank does in one step. Tensors are given in dictionaries, by their names.

    `process` and `began` have further fields of `Process` and `StepBegan`, and any other keyword is
    a field of `OptimizerStepped`.
    """
    working = before if working is None else working
    keep = Keep.VALUES if stepped.get("to_replay_whole") else Keep.SKETCH
    beginning = StepBegan(
        rank=0,
        step=0,
        process=Process(**process or {}),
        passes=list(passes),
        working=[parts(working)],
        first_names={name: name for name in working},
    )
    end = OptimizerStepped(
        rank=0,
        step=0,
        groups=[ParamGroup(optimizer, 0, settings or {"lr": 0.1})],
        group_of={} if stepped.get("is_skipped") else dict.fromkeys(before, 0),
        before=parts(before),
        after=parts(before if after is None else after),
        gradients={
            name: STORE.add_gradient(Slice.of(gradient), keep)
            for name, gradient in (gradients or {}).items()
        },
        state_before=_state(state or {}),
        state_after=_state(state_after or state or {}),
        **stepped,
    )
    return replace(beginning, **began or {}), end


def _state(state):
    def entry(value):
        if isinstance(value, int):
            return StateEntry(norm=float(value), number=value)
        held = Slice.of(value)
        projection = projection_of(held.region, held.values)
        part = STORE.add(held, Keep.VALUES)
        return StateEntry(norm=held.values.norm().item(), part=part, projection=projection)

    return {name: {key: entry(v) for key, v in entries.items()} for name, entries in state.items()}


def recording(*steps, resume_at=None, is_baseline=False):
    """Each step is what `rank` returns, or a list of that. All goes through the log's format."""
    events = []
    for number, ranks in enumerate(steps, start=1):
        ranks = ranks if isinstance(ranks, list) else [ranks]
        first_step = resume_at if resume_at and number >= resume_at else 1
        for index, (began, stepped) in enumerate(ranks):
            process = replace(began.process, world_size=len(ranks), first_step=first_step)
            events.append(replace(began, rank=index, step=number, process=process))
            events.append(replace(stepped, rank=index, step=number))
    decoded = [log.decode(log.encode(event), type(event)) for event in events]
    return Recording(decoded, STORE, is_baseline)


class MadeUpBaseline:
    """`rerun` gets a `Rerun` and returns the steps of that run. By default they are the same."""

    def __init__(self, *steps, rerun=None, unordered=None, was_forked=False):
        self.run = recording(*steps, is_baseline=True)
        self.unordered_run = unordered and recording(*unordered, is_baseline=True)
        self.was_forked = was_forked
        self.reruns = []
        self._rerun = rerun or (lambda how: steps)

    @contextlib.contextmanager
    def rerun(self, how):
        self.reruns.append(how)
        yield recording(*self._rerun(how)[: how.steps], is_baseline=True)


def judged(checker, run, baseline=None, more_events=(), **context):
    """Its findings as (quantity, step, kind of cause), and all else that it says."""
    events = [*run.events(), *more_events]
    results = run_checkers([checker], events, Context(run, baseline, **context))
    verdict = verdict_of(results, ranks=len(run.steps[0].ranks))
    doubts = [result.text for result in results if isinstance(result, Doubt)]
    assert not any(doubt.startswith("shardcheck failed") for doubt in doubts), doubts
    return SimpleNamespace(
        faults=[(f.quantity, f.step, f.diagnosis and f.diagnosis.kind) for f in verdict.findings],
        first=verdict.findings[0] if verdict.findings else None,
        first_module=verdict.first_module,
        doubts=doubts,
        notes=verdict.notes,
        unjudged=verdict.unjudged,
        comparisons=verdict.comparisons,
        passes=not verdict.findings and not doubts,
    )
