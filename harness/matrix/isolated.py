"""Cases that change one setting, and leave all the others as near their defaults as they can.

They serve two ends. An option of the arrays runs alone, because in an array's row another
option's known bug, or its absence from an older release, can hide this option's failure. A slow
feature, such as `torch.compile`, runs only in this way, because as an axis it would take hours.
"""

import itertools
from collections.abc import Iterator, Sequence

from components_to_test import TRIED_SINGLY
from harness.case import INITS, spell
from harness.matrix.mode import Avoid, Mode
from harness.matrix.reasons import ChosenCase, Purpose, Reason
from harness.matrix.space import Row

_LOOP_OPTIONS = ("no_sync", "clip", "recompute", "two_groups", "schedule")

_SDPA = ("attn_implementation=sdpa",)
# Each kind of dropout has a different rate, so that it shows if an engine leaves one out.
_DROPOUT_RATES = ("embd_pdrop=0.1", "attn_pdrop=0.2", "resid_pdrop=0.3")
_DROPOUT = {"model": "gpt2", "model_config": _DROPOUT_RATES, "dropout": True}
SLOW_FEATURES: list[Row] = [
    {"model": "gpt2", "model_config": _SDPA},
    {"model": "llama", "model_config": _SDPA},
    {"model": "bert", "model_config": _SDPA},
    {"model": "albert", "model_config": _SDPA},
    {"model": "beit", "model_config": _SDPA},
    # GPT-2 has tied weights, and Llama has buffers that no checkpoint holds.
    *({"model": model, "init": init} for init in INITS[1:] for model in ("gpt2", "llama")),
    {"model": "nested_model", "compile": "model"},
    {"model": "gpt2", "compile": "blocks"},
    {**_DROPOUT, "recompute": True, "accumulate": 2},
    {**_DROPOUT, "check": "checkpoint"},
    {"model": "lora_bf16", "precision": "bf16"},
]
# The nightly tier also runs each slow feature with each of these, in some mode.
_COMPANIONS: list[Row] = [
    {"precision": "bf16", "accumulate": 2},
    {"check": "overflow", "precision": "fp16"},
    {"check": "checkpoint"},
]
# Beside a slow feature these keep their defaults, so that the search for an accepted row is short.
_KEPT_AT_DEFAULT = ("check", *_LOOP_OPTIONS, "seed")


def options_alone(mode: Mode) -> Iterator[ChosenCase]:
    """Yields each check in each precision, and then each other value of each option."""
    possible = mode.possible
    wanted: list[Row] = [
        {"check": check, "precision": precision}
        for check, precision in itertools.product(possible["check"], possible["precision"])
    ]
    # Many faults of an option show only in what is kept between micro-batches.
    accumulating = {"check": "numerics", "accumulate": 2}
    wanted.append(accumulating)
    for axis in (*_LOOP_OPTIONS, *mode.engine.axes):
        if axis in possible:
            wanted += [{**accumulating, axis: value} for value in mode.axes[axis][1:]]

    for settings in wanted:
        # What the mode refuses with accumulation runs without it.
        without_accumulation = {axis: v for axis, v in settings.items() if axis != "accumulate"}
        for fixed in (settings, without_accumulation):
            if not all(value in possible[axis] for axis, value in fixed.items()):
                continue
            if row := _nearest_to_defaults(mode, fixed, Avoid.CRASHES):
                detail = f"{_describe(fixed)}, with no other option to hide its failure"
                yield ChosenCase(mode.case(row), Reason(Purpose.ONE_SETTING, detail))
                break


def slow_features_of(mode: Mode) -> list[Row]:
    """Lists the settings, the models and the engine's options that stay out of the arrays."""
    features = [feature for feature in SLOW_FEATURES if feature["model"] in mode.models]
    for name in TRIED_SINGLY:
        if name in mode.models:
            features.append({"model": name, "optimizer": mode.models[name].own_optimizer})
    for axis in mode.engine.tried_singly:
        features += [{axis: value} for value in mode.engine.axes[axis][1:]]
    return features


def slow_feature_cases(modes: Sequence[Mode], tier: str) -> Iterator[ChosenCase]:
    """Smoke has the first feature, full has each in some mode, and nightly each in every mode."""
    features = slow_features_of(modes[0])
    if tier == "smoke":
        features = features[:1]
    for turn, feature in enumerate(features):
        yield from _in_some_mode(modes, feature, turn=turn)
        if tier == "nightly":
            for mode in modes:
                yield from _in_some_mode([mode], feature, turn=0)
            for shift, companion in enumerate(_COMPANIONS, start=1):
                yield from _in_some_mode(modes, companion | feature, turn=turn + shift)


def _in_some_mode(modes: Sequence[Mode], feature: Row, *, turn: int) -> list[ChosenCase]:
    """Returns one case or none. The modes take turns, but one that has no known bug here wins."""
    first = turn % len(modes)
    for avoid in (Avoid.WRONG_GRADIENTS, Avoid.CRASHES, Avoid.NOTHING):
        for mode in [*modes[first:], *modes[:first]]:
            defaults = {axis: mode.possible[axis][0] for axis in _KEPT_AT_DEFAULT}
            if row := _nearest_to_defaults(mode, defaults | feature, avoid):
                detail = f"{_describe(feature)}, which is too slow for the arrays"
                return [ChosenCase(mode.case(row), Reason(Purpose.ONE_SETTING, detail))]
    return []


def _nearest_to_defaults(mode: Mode, fixed: Row, avoid: Avoid) -> Row | None:
    space = mode.space(avoid=avoid)
    return space.nearest(space.defaults, fixed)


def _describe(settings: Row) -> str:
    words: list[str] = []
    for axis, value in settings.items():
        if axis == "model_config":
            words += value
        else:
            words.append(f"{axis}={spell(value)}")
    return " ".join(words)
