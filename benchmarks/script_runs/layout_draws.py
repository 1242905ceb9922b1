"""Correct model-parallel scripts, drawn over layouts, precisions and seeds."""

import math
import random
import shlex
import sys

from harness.scripts.comparison import Comparison

SCRIPTS = "suites.script_layouts"
STEPS = 4
USUAL_RANKS = (2, 2, 4)
SPLITS = ("tensor", "sequence", "fused", "experts", "shared-experts")
SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
# Of each hundred seeds, these get more ranks.
RANKS_BY_SEED = {0: 16, 50: 8}


def _line(ranks: int, script: str, flags: list[str]) -> str:
    launcher = ["suites.scripts.torchrun", str(ranks), "-m"] if ranks > 1 else []
    return shlex.join([sys.executable, "-m", *launcher, f"{SCRIPTS}.{script}", *flags])


def _sizes(draw: random.Random, ranks: int) -> dict[str, int]:
    """Of the axes. Data parallelism is never the only one."""
    while True:
        sizes = {axis: draw.choice((1, 1, 2, 2, 4)) for axis in ("dp", "tp", "cp", "pp")}
        if math.prod(sizes.values()) == ranks > sizes["dp"]:
            return sizes


def _by_hand(draw: random.Random, seed: int) -> Comparison:
    ranks = RANKS_BY_SEED.get(seed % 100) or draw.choice(USUAL_RANKS)
    sizes = dict.fromkeys(("dp", "tp", "cp", "pp"), 2) if ranks == 16 else _sizes(draw, ranks)
    both = [f"--seed={seed}", f"--precision={draw.choice(('fp32', 'fp32', 'bf16', 'fp16'))}"]
    both += [f"--layers={max(2, sizes['pp'])}", f"--width={draw.choice((32, 48, 64))}"]
    if draw.random() < 0.4:
        both.append("--clip")
    if ranks == 2 and draw.random() < 0.2:
        sizes = {"dp": 2, "tp": 1, "cp": 1, "pp": 1}
    flags = [f"--{axis}={sizes[axis]}" for axis in ("tp", "cp", "pp")]
    if sizes["tp"] > 1 and draw.random() < 0.5:
        flags.append("--sp")
    has_experts = sizes["dp"] == ranks or (sizes["dp"] > 1 and draw.random() < 0.3)
    if has_experts:
        both.append("--experts=4")
        flags.append("--ep")
    elif sizes["dp"] > 1:
        # DDP's own reduction does not expect several forward passes before a backward pass.
        kinds = ["none", "zero", "fsdp"] + (["ddp"] if sizes["pp"] == 1 else [])
        flags.append(f"--shard={draw.choice(kinds)}")
    if draw.random() < 0.4:
        flags.append("--redraw")
    baseline = _line(1, "by_hand", both)
    if draw.random() < 0.1 and "--redraw" not in flags:
        baseline = _line(2, "by_hand", [*both, draw.choice(("--tp=2", "--pp=2"))])
    return Comparison(
        command=_line(ranks, "by_hand", both + flags),
        baseline=baseline,
        steps=STEPS,
        backend="gloo",
    )


def _by_torch(draw: random.Random, seed: int) -> Comparison:
    """With DTensors, or with `torch.distributed.pipelining`."""
    both = [f"--seed={seed}"]
    if draw.random() < 0.5:
        script, flags = "torch_meshes", [draw.choice(SPLITS)]
        sharding = "fsdp2"
    else:
        script, flags = "torch_stages", [f"--schedule={draw.choice(SCHEDULES)}"]
        flags.append(f"--cut={draw.choice(('delete', 'delete', 'renumber'))}")
        sharding = "fsdp"
    ranks = draw.choice(USUAL_RANKS)
    if ranks > 2:
        flags.append(f"--data-parallel={sharding}")
    return Comparison(
        command=_line(ranks, script, both + flags),
        baseline=_line(1, script, both),
        steps=STEPS,
        backend="gloo",
    )


def draw_layout(draw: random.Random, seed: int, folder: str) -> Comparison:
    if seed % 100 not in RANKS_BY_SEED and draw.random() < 0.25:
        return _by_torch(draw, seed)
    return _by_hand(draw, seed)
