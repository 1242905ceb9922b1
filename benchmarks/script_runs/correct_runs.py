"""Correct scripts, drawn over layouts, models, optimizers, precisions and seeds. All must agree."""

import random
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from harness.judge.verdict import CannotJudge, Outcome, Verdict
from harness.scripts.api import run_comparison
from harness.scripts.comparison import Comparison

AT_A_TIME = 2
TRAINERS_SHARE = 0.12
_TORCHS = ("ddp", "zero-redundancy", "fsdp", "fsdp2", "hsdp", "tp")
_DEEPSPEEDS = (*(f"deepspeed{stage}" for stage in range(4)), "offload2", "offload3")
_COLOSSALS = ("colossalai1", "colossalai2", "gemini")
_WHOLE_TENSORS = ("ddp", "fsdp2", "hsdp")
_TWO_IN_FP16 = ("muon", "fp16")


def _python(*words: object) -> str:
    return shlex.join([sys.executable, "-m", *map(str, words)])


def _loop(draw: random.Random, seed: int, folder: str) -> Comparison:
    """It avoids what the ledger and the manual know to go wrong."""
    layout = draw.choice(draw.choices([_TORCHS, _DEEPSPEEDS, _COLOSSALS], [15, 4, 1])[0])
    precision = draw.choice(("fp32", "fp32", "bf16", "fp16")[2 * (layout in _COLOSSALS) :])
    if precision == "fp16" and layout in ("zero-redundancy", "deepspeed0", "tp"):
        precision = "bf16"
    optimizers = [
        "adamw",
        "sgd",
        *["fused", "muon", "own", "adafactor"] * (layout in _WHOLE_TENSORS),
    ]
    optimizer = "adamw" if layout in ("zero-redundancy", "gemini") else draw.choice(optimizers)
    if optimizer == "adafactor" and layout != "ddp":  # torch's raises on sharded DTensors
        optimizer = "adamw"
    model = draw.choice(("mlp", "language", "language", "convolutional"))
    ranks = 4 if layout == "hsdp" else draw.choice((2, 2, 4) if layout == "tp" else (2, 2, 2, 3))
    both = [f"--seed={seed}", f"--model={model}", f"--optimizer={optimizer}"]
    both += [f"--precision={precision}", "--batch=24", "--samples=72", "--steps=6"]
    # With two optimizers, clipping spreads one's inf to the other, whose step is not skipped.
    may_clip = (
        layout not in ("tp", "gemini", "deepspeed0") and (optimizer, precision) != _TWO_IN_FP16
    )
    both += ["--clip=0.3"] * (draw.random() < 0.4 and may_clip)
    both += ["--shuffle"] * (draw.random() < 0.2)
    own = [f"--layout={layout}", f"--ranks={ranks}"]
    own += ["--accumulate=2"] * (draw.random() < 0.5 and layout not in _COLOSSALS)
    own += ["--compile"] * (draw.random() < 0.1 and layout in ("ddp", "fsdp2"))
    own += ["--meta"] * (draw.random() < 0.3 and layout == "fsdp2" and model != "language")
    resumes = (
        draw.random() < 0.2 and layout in ("ddp", "fsdp2", "deepspeed2") and precision != "fp16"
    )
    launches = [["--steps=3", f"--save={folder}"], [f"--resume={folder}"]] if resumes else [[]]
    script = "benchmarks.script_runs.loop"
    needs_gpu = layout in _COLOSSALS or (layout in _DEEPSPEEDS and precision == "fp16")
    return Comparison(
        command=" && ".join(_python(script, *both, *own, *flags) for flags in launches),
        baseline=_python(script, *both),
        backend="emulated" if needs_gpu else "gloo",
    )


def _trainer(draw: random.Random, seed: int, folder: str) -> Comparison:
    name = draw.choice(("hugging_face_trainer", "accelerate_loop", "lightning_trainer"))
    script = f"suites.scripts.{name}"
    both = [f"--seed={seed}", f"--precision={draw.choice(('fp32', 'bf16'))}", f"--out={folder}"]
    accumulate = f"--accumulate={draw.choice((1, 2))}"
    command = _python("suites.scripts.torchrun", 2, "-m", script, *both, accumulate)
    return Comparison(command=command, baseline=_python(script, *both), backend="gloo")


def _verdict_of(seed: int) -> Verdict | None:
    draw = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        comparison = (_trainer if draw.random() < TRAINERS_SHARE else _loop)(draw, seed, folder)
        try:
            result = run_comparison(comparison)
        except CannotJudge as error:
            print(f"{seed}: no verdict: {comparison.repeat}\n{error}", flush=True)
            return None
    verdict = result.verdict
    summary = f"{result.engine}, {result.precision}, {verdict.closest:.2f}"
    print(f"{seed}: {summary if verdict.outcome is Outcome.AGREES else result}", flush=True)
    return verdict


def measure(seeds: Iterable[int]) -> None:
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        verdicts = list(pool.map(_verdict_of, seeds))
    counts = Counter(verdict.outcome.value if verdict else "no verdict" for verdict in verdicts)
    closest = max(v.closest for v in verdicts if v and v.outcome is Outcome.AGREES)
    print(f"{dict(counts)}; the closest came to {closest:.2f} of its bound")
