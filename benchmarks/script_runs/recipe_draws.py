"""Draws the switches of `recipes`, in combinations that are correct and that `compare` supports."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REAL_SIZE_SHARE = 1 / 6
_ENGINES = {"ddp": 30, "zero": 10, "fsdp": 17, "fsdp2": 38, "deepspeed": 5}
_MODELS = {"gpt": 5, "lora": 2, "lstm": 2, "vit": 2, "convnet": 2, "mlp": 3, "regression": 2}
# The rows and columns of the largest tensor. The largest are the rarest, for what they cost.
_REAL_SIZES = {(8192, 128): 5, (16_000, 128): 3, (32_000, 256): 2, (50_257, 256): 1}
# Under these a script can change its weights in place, and save them on CPU.
_WHOLE_TENSORS = ("ddp", "zero", "fsdp2")

Switches = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    baseline: Switches
    launches: list[Switches]
    earlier: Switches | None = None  # a run whose checkpoints are there from the start


def flags(switches: Switches) -> list[str]:
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in switches.items()
        if value is not None and value is not False
    ]


def draw_recipe(draw: random.Random, folder: Path) -> Recipe:
    engine = _weighted(draw, _ENGINES)
    is_large = draw.random() < REAL_SIZE_SHARE
    both = _model(draw, engine, is_large, folder)
    both |= _arithmetic(draw, engine, both["model"], is_large)
    both |= _between_steps(draw, engine, both)
    both["data-seed"] = draw.randrange(10**6)
    both["seed"] = None if draw.random() < 0.2 else draw.randrange(10**6)
    both["steps"] = 4 if is_large else draw.choice((6, 7, 8))
    command = _distribution(draw, engine, both, is_large)
    baseline = {"seed": draw.randrange(10**6)} if draw.random() < 0.25 else {}

    launches: list[Switches] = [{}]
    earlier = None
    if engine in _WHOLE_TENSORS and draw.random() < (0.15 if is_large else 0.4):
        both |= {"out": folder / "out", "keep": draw.choice((0, 2, 2))}
        both["safetensors"] = draw.random() < 0.5 and both["model"] != "lstm"
        if engine == "ddp" and draw.random() < 0.25:
            earlier = both | {"stop-at": 3}
        elif draw.random() < 0.7:
            launches = _resume(draw, both, is_large)
    return Recipe(both | baseline, [both | command | launch for launch in launches], earlier)


def _model(draw: random.Random, engine: str, is_large: bool, folder: Path) -> Switches:
    names = set(_MODELS)
    if is_large:
        names -= {"vit", "convnet"}
    if engine == "fsdp":
        names -= {"lstm"}
    if engine == "deepspeed":
        names &= {"gpt", "mlp", "regression"}
    model = _weighted(draw, {name: share for name, share in _MODELS.items() if name in names})
    inputs, width = draw.choice((61, 97, 256)), draw.choice((16, 32, 48))
    if is_large:
        inputs, width = _weighted(draw, _REAL_SIZES)
    switches: Switches = {"model": model, "inputs": inputs, "width": width}
    if model == "lora":
        switches |= {"tied": True, "pretrained": folder / "pretrained.pt"}
    if model == "gpt":
        switches["tied"] = draw.random() < 0.6
    if model in ("gpt", "vit") and draw.random() < 0.2:
        switches["dropout"] = 0.1
    return switches


def _arithmetic(draw: random.Random, engine: str, model: str, is_large: bool) -> Switches:
    precisions = {"fp32": 5, "bf16": 3, "pure-bf16": 1, "fp16": 1}
    if is_large or engine == "zero":  # fp16 is slow on CPU, and `zero` has no scaler of its own
        del precisions["fp16"]
    if engine == "deepspeed" or model == "lstm":
        precisions = {"fp32": 1}
    optimizers = {"adamw": 6, "sgd": 2, "rmsprop": 1, "nadam": 1}
    if engine in ("ddp", "fsdp2"):
        optimizers["schedule-free"] = 2
    if engine == "deepspeed":
        optimizers = {"adamw": 1}
    switches = {"precision": _weighted(draw, precisions), "optimizer": _weighted(draw, optimizers)}
    switches["weight-decay"] = draw.choice((0.0, 0.01, 0.1))
    if switches["precision"] == "fp16":
        switches["loss-scale"] = draw.choice((2**10, 2**16))
    if switches["optimizer"] != "schedule-free":
        switches["schedule"] = draw.choice(("constant", "cosine", "cosine", "linear", "step"))
    if draw.random() < 0.55:
        switches["clip"] = draw.choice((0.1, 0.5, 1.0))
        switches["clip-by-hand"] = engine in _WHOLE_TENSORS and draw.random() < 0.35
    return switches


def _between_steps(draw: random.Random, engine: str, both: Switches) -> Switches:
    switches: Switches = {"evaluate-every": draw.choice((0, 0, 2, 3))}
    if engine not in _WHOLE_TENSORS or both["optimizer"] == "schedule-free":
        return switches
    switches["ema"] = draw.random() < 0.2
    switches["lookahead"] = draw.random() < 0.12
    if draw.random() < 0.22:
        may_normalise = both["model"] in ("mlp", "regression", "convnet") and draw.random() < 0.5
        switches["constraint"] = "unit-norm" if may_normalise else "max-norm"
    return switches


def _distribution(draw: random.Random, engine: str, both: Switches, is_large: bool) -> Switches:
    switches: Switches = {"engine": engine, "ranks": 2 if is_large or draw.random() < 0.87 else 3}
    switches["seed-by-rank"] = draw.random() < 0.25
    if draw.random() < 0.4:
        switches["accumulate"] = 2
        switches["no-sync"] = engine in _WHOLE_TENSORS and draw.random() < 0.6
    if engine == "deepspeed":
        switches["zero-stage"] = draw.choice((1, 2, 3))
    if engine in ("fsdp", "fsdp2") and both["precision"] == "bf16":
        switches["cast-weights"] = draw.random() < 0.6
    # `to_empty` unties weights, and only these models reset all of their parameters.
    may_wait = both["model"] in ("gpt", "mlp", "regression", "convnet") and not both.get("tied")
    switches["meta"] = engine == "fsdp2" and may_wait and draw.random() < 0.4
    return switches


def _resume(draw: random.Random, both: Switches, is_large: bool) -> list[Switches]:
    """Two launches. It changes what `both` has, where the resume needs that."""
    stop = 3
    if not is_large and draw.random() < 0.25:
        stop, both["steps"] = 12, 15
    second: Switches = {}
    if draw.random() < 0.35:
        both["keep"] = 0
        second["resume"] = both["out"] / f"step-{(stop - 1) // 2 * 2}"
    if not is_large and draw.random() < 0.35:
        second["ranks"] = draw.choice((2, 3, 3))
    return [{"stop-at": stop}, second]


def _weighted(draw: random.Random, shares: dict[Any, int]) -> Any:
    return draw.choices(list(shares), list(shares.values()))[0]
