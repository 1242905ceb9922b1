"""Estimates a case's peak memory, and refuses one that would not fit before its model has run.

Sizes are in bytes for each parameter, unless a name says otherwise. docs/figures.md has the runs
that the estimate is held to.
"""

import bisect
from typing import NamedTuple

from harness.case import CHECKS, OWN, Case
from harness.engines.catalog import declarations_of
from harness.judge.verdict import CannotJudge
from harness.ranks import settings
from harness.ranks.gpus import find_gpus
from harness.ranks.nodes import nodes
from harness.workload.finding import is_built_in
from harness.workload.probing import traits_of
from harness.workload.size import TooLarge, available_bytes
from harness.workload.traits import HEAVY_ELEMENTS, ModelTraits

GIB = 2**30
BYTES_A_CHECK = 5 * GIB // 8  # the command and its servers, whose libraries the ranks share
BYTES_A_RANK = GIB // 16
BYTES_A_CUDA_CONTEXT = GIB
MOST_ELEMENTS = 2**42


class Size(NamedTuple):
    elements: int
    largest: int = 0  # the elements of its largest parameter
    activation_bytes: int = 0
    float64_scores: int = 0  # those of fused attention, if the truth is computed in float64


class Need(NamedTuple):
    host: int  # bytes, on each node
    gpu: int  # bytes, on each GPU


class _Phase(NamedTuple):
    """Bytes that are held at one moment of a step."""

    device: float  # by each rank, where it computes
    one_rank: float  # besides, by one rank at a time
    host: float  # by all ranks together


def _phases(case: Case, size: Size, stage: int, on_gpus: bool) -> list[_Phase]:
    (elements, largest, activations, scores), ranks = size, case.most_ranks
    working = 4 if case.precision == "fp32" else 2
    moments = 4 if case.optimizer == "sgd" else 8
    optimizer = moments + (4 if working == 2 else 0)

    def spread(total: float, from_stage: int) -> float:
        return total * elements / (ranks if stage >= from_stage else 1)

    resting = spread(working, 3) + spread(optimizer, 1)
    # Its gradients and their buckets, and the largest tensor as it is gathered and reduced.
    gathered = 3 * working * largest if stage >= 2 else 0
    stepping = spread(2 * working, 2) + gathered + activations
    copies = CHECKS[case.check].kept_states + (1 if case.judge == "loose" else 0)
    kept = copies * (4 + moments) * elements
    if stage == 0:
        kept += 4 * elements * (ranks - 1)
    if elements <= HEAVY_ELEMENTS:  # the references stay built, with real DDP on every rank
        resting += 32 * elements + 2 * activations
        kept += 24 * elements
    truth = 8 * elements + 2 * 8 * largest + 2 * activations
    if on_gpus:  # which, unlike the CPU, have no fused attention in float64
        truth += 8 * scores
    # Rank 0 steps two copies of a model's own optimizer, with whole tensors from the host.
    replay = 0
    if case.optimizer == OWN:
        replay = 2 * (8 + moments) * elements
        kept += 12 * elements
    return [
        _Phase(resting, truth + replay, kept + 14 * elements),
        _Phase(resting + stepping, replay, kept + 14 * elements),
        _Phase(0, 0, kept + 4 * elements * ranks),  # each rank builds the plain model
    ]


def need_of(case: Case, size: Size, gpus: int, stage: int | None = None) -> Need:
    """`gpus` are the real ones on each node. Without any, all is in the host's memory."""
    stage = declarations_of(case.engine).zero_stage(case) if stage is None else stage
    ranks, phases = -(-case.most_ranks // nodes.count), _phases(case, size, stage, gpus > 0)
    fixed, share = BYTES_A_CHECK + ranks * BYTES_A_RANK, ranks / case.most_ranks
    if not gpus:
        host = max(ranks * phase.device + phase.one_rank + share * phase.host for phase in phases)
        return Need(fixed + int(host), 0)
    sharing = -(-ranks // gpus)
    gpu = max(sharing * (phase.device + BYTES_A_CUDA_CONTEXT) + phase.one_rank for phase in phases)
    host = ranks * BYTES_A_CUDA_CONTEXT + share * max(phase.host for phase in phases)
    return Need(fixed + int(host), int(gpu))


def size_of(traits: ModelTraits) -> Size:
    scores = traits.fused_scores if traits.float64 else 0
    return Size(traits.elements, traits.largest, traits.activation_bytes, scores)


def traits_if_it_fits(case: Case, stage: int | None = None) -> ModelTraits:
    """`stage` takes the place of the ZeRO stage that the case has."""
    gpus = find_gpus() if settings.backend in ("auto", "nccl") else None
    count, free = (
        len(gpus.usable) if gpus else 0,
        Need(available_bytes(), gpus.memory if gpus else 0),
    )
    if is_built_in(case.model):
        count = 0  # any number of its ranks can share a GPU

    def lacks(size: Size) -> str:
        need = need_of(case, size, count, stage)
        if need.gpu > free.gpu:
            return f"{need.gpu / GIB:,.1f} GiB on each GPU, which has {free.gpu / GIB:,.1f} GiB"
        if need.host > free.host:
            there = f"{free.host / GIB:,.1f} GiB are available"
            return f"{need.host / GIB:,.1f} GiB of memory, and {there}"
        return ""

    ranks = f"{case.most_ranks} ranks" if case.most_ranks > 1 else "1 rank"
    if lack := lacks(Size(0)):
        raise CannotJudge(f"before any model, {ranks} need about {lack}. Use fewer ranks.")
    if is_built_in(case.model) and not case.model_config:  # which may make it large
        return traits_of(*case.model_key)
    heavy = range(HEAVY_ELEMENTS + 1, MOST_ELEMENTS)
    most = HEAVY_ELEMENTS + bisect.bisect(heavy, False, key=lambda n: bool(lacks(Size(n))))
    try:
        traits = traits_of(*case.model_key, most)
        if not lacks(size := size_of(traits)):
            return traits
    except TooLarge as error:
        size = Size(error.elements)
    shrink = "leave out --full-size" if case.full_size else "build it smaller"
    if not lacks(Size(size.elements, size.largest)):  # so it is the activations that do not fit
        raise CannotJudge(
            f"{case.model}'s batches are too large for this machine: the {case.check} check on "
            f"{ranks} needs about {lacks(size)}. Use smaller batches or shorter sequences."
        )
    raise CannotJudge(
        f"{case.model} is too large for this machine: with its {size.elements:,} parameters, the "
        f"{case.check} check on {ranks} needs about {lacks(size)}. "
        f"Use {'more GPUs' if count else 'fewer ranks'}, a higher ZeRO stage, or {shrink}."
    )
