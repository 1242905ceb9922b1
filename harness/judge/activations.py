"""The first module that leaves its noise while what it is given is within its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.judge.tensors import distance, norm

# Twice the judge's: an engine that splits a layer rounds in more places than DDP does.
NOISE_MARGIN = 8.0
COLUMNS_SAMPLED = 64

Call = tuple[str, int]  # a module's path, and how often it had been called before
# By "input 0", "output 0", "input gradient 0" and so on.
Flow = Mapping[str, Tensor]


class Expected(NamedTuple):
    truth: Tensor
    noise: float  # as a share of its norm


class Suspect(NamedTuple):
    turn: tuple[int, int]  # the earliest sorts first
    module: str
    wrong: str  # "output", "backward pass" or "weights' gradient"


def expected_of(truth: Flow, baseline: Flow, scale: float, eps: float) -> dict[str, Expected]:
    """`scale` is that of the baseline's gradients."""
    expected = {}
    for key, true in truth.items():
        if key in baseline and (size := norm(true)) > 0:
            gap = distance(baseline[key] / (scale if "gradient" in key else 1), true)
            expected[key] = Expected(true, max(gap / size, eps))
    return expected


def share_off(actual: Tensor, truth: Tensor) -> float | None:
    """None if they cannot be compared. A shard's columns are held to the nearest true ones."""
    if actual.ndim != truth.ndim:
        return None
    if actual.ndim > 2 and actual.shape[:2] != truth.shape[:2] == actual.shape[1::-1]:
        actual = actual.transpose(0, 1)  # the sequence comes first
    cut = [dim for dim in range(actual.ndim) if actual.shape[dim] != truth.shape[dim]]
    if not cut:
        return distance(actual, truth) / norm(truth)
    ours, true = (
        t.movedim(cut[0], 0).reshape(t.shape[cut[0]], -1).double() for t in (actual, truth)
    )
    ours = ours[ours.any(1)]  # without padding
    if len(cut) > 1 or not 0 < len(ours) <= len(true):
        return None
    ours = ours[:: -(-len(ours) // COLUMNS_SAMPLED)]
    gaps = torch.cdist(ours, true, compute_mode="donot_use_mm_for_euclid_dist").min(1).values
    return norm(gaps) / (norm(true) * (len(ours) / len(true)) ** 0.5)


def best_scale(
    flows: Mapping[Call, Flow],
    expected: Mapping[Call, Mapping[str, Expected]],
    scales: Sequence[float],
) -> tuple[int, float] | None:
    """Which of these the engine's gradients have, by the one nearest the loss; and its place."""
    for place, (call, own) in reversed(list(enumerate(expected.items()))):
        actual, true = flows.get(call, {}).get("output gradient 0"), own.get("output gradient 0")
        if actual is not None and true and share_off(actual, true.truth) is not None:
            return place, min(scales, key=lambda s: share_off(actual / s, true.truth) or 0.0)
    return None


def suspects(
    flows: Mapping[Call, Flow],
    expected: Mapping[Call, Mapping[str, Expected]],
    scale: float,
    wrong_weights: Collection[str],
) -> Iterator[Suspect]:
    """`expected` is in the order in which the plain model's calls end."""
    for place, (call, own) in enumerate(expected.items()):
        path, within = call[0], _within_noise(flows.get(call, {}), own, scale)
        if False in within["output"] and False not in within["input"]:
            yield Suspect((0, place), path, "output")
        elif set(within["output gradient"]) == {True} and False not in within["input"]:
            if False in within["input gradient"]:
                yield Suspect((1, -place), path, "backward pass")
            elif any(name.rpartition(".")[0] == path for name in wrong_weights):
                yield Suspect((1, -place), path, "weights' gradient")


def _within_noise(flow: Flow, own: Mapping[str, Expected], scale: float) -> dict[str, list[bool]]:
    kinds = ("input", "output", "input gradient", "output gradient")
    within: dict[str, list[bool]] = {kind: [] for kind in kinds}
    for key in flow.keys() & own.keys():
        off = share_off(flow[key] / (scale if "gradient" in key else 1), own[key].truth)
        if off is not None:
            within[key.rpartition(" ")[0]].append(off <= NOISE_MARGIN * own[key].noise)
    return within


def first_module(found: Sequence[Suspect]) -> tuple[str, str] | None:
    """Its name, and what is wrong with it. A fault in a child shows in its parents too."""
    if not found:
        return None
    first = min(found)
    while first.turn[0] and (inner := [s for s in found if _passes_on(s, first)]):
        first = min(inner)
    others = {s.module for s in found if s.wrong == first.wrong == "weights' gradient"}
    if len(others) > 1 and all(suspect.wrong == first.wrong for suspect in found):
        return first.module, (
            f"its weights' gradient is wrong, as in {len(others) - 1} more modules, though every "
            "activation's is right: look at how gradients are reduced, scaled and summed"
        )
    return first.module, f"its {first.wrong} is wrong, though what it is given is right"


def _passes_on(child: Suspect, parent: Suspect) -> bool:
    is_inside = child.module.startswith(f"{parent.module}." if parent.module else "")
    return is_inside and child.module != parent.module and child.wrong == "backward pass"
