"""What is tried one thing at a time, beside the defaults. As axes, these would take hours."""

from collections.abc import Iterator, Sequence

from components_to_test import TRIED_SINGLY
from harness.case import INITS, Case
from harness.matrix.goals import Row
from harness.matrix.mode import Mode

_SDPA = ("attn_implementation=sdpa",)
# A rate for each kind, so that one which an engine leaves out shows.
_RATES = ("embd_pdrop=0.1", "attn_pdrop=0.2", "resid_pdrop=0.3")
_DROPOUT = {"model": "gpt2", "model_config": _RATES, "dropout": True}
SETTINGS: list[Row] = [
    *({"model": m, "model_config": _SDPA} for m in ("gpt2", "llama", "bert", "albert", "beit")),
    # One has tied weights, and the other buffers that no checkpoint holds.
    *({"model": m, "init": init} for init in INITS[1:] for m in ("gpt2", "llama")),
    {"model": "nested_model", "compile": "model"},
    {"model": "gpt2", "compile": "blocks"},
    {**_DROPOUT, "recompute": True, "accumulate": 2},
    {**_DROPOUT, "check": "checkpoint"},
    {"model": "lora_bf16", "precision": "bf16"},
]
# What the nightly tier also runs each with, in some mode of each engine.
COMPANIONS: list[Row] = [
    {"precision": "bf16", "accumulate": 2},
    {"check": "overflow", "precision": "fp16"},
    {"check": "checkpoint"},
]
# They stay at their first value, so that a search for an accepted row is short.
_HELD = ("check", "no_sync", "clip", "recompute", "two_groups", "schedule", "seed")


def single_cases(modes: Sequence[Mode], tier: str) -> list[Case]:
    """Smoke has the first single, full has each in some mode, and nightly each in every mode."""
    singles = list(singles_of(modes[0]))[: 1 if tier == "smoke" else None]
    cases = []
    for turn, single in enumerate(singles):
        cases += _in_some_mode(modes, turn, single)
        if tier == "nightly":
            cases += [case for mode in modes for case in _in_some_mode([mode], 0, single)]
            for shift, companion in enumerate(COMPANIONS, 1):
                cases += _in_some_mode(modes, turn + shift, companion | single)
    return cases


def singles_of(mode: Mode) -> Iterator[Row]:
    yield from (row for row in SETTINGS if row["model"] in mode.models)
    for name in filter(mode.models.__contains__, TRIED_SINGLY):
        yield {"model": name, "optimizer": mode.models[name].own_optimizer}
    for axis in mode.engine.tried_singly:
        yield from ({axis: value} for value in mode.engine.axes[axis][1:])


def _in_some_mode(modes: Sequence[Mode], turn: int, single: Row) -> list[Case]:
    """The modes take turns. A case that a known bug blinds shows little else, so it comes last."""
    in_turn = [modes[(turn + step) % len(modes)] for step in range(len(modes))]
    for narrowed in (Mode.sighted, Mode.sound, lambda mode, space: space):
        for mode in in_turn:
            held = {axis: mode.possible[axis][:1] for axis in _HELD}
            space = narrowed(mode, mode.space(held | {axis: [v] for axis, v in single.items()}))
            if row := space.nearest(space.defaults, {}):
                return [mode.case(row)]
    return []
