"""Correct scripts, drawn over layouts, models, optimizers, precisions and seeds. All must agree."""

import random
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.script_runs.recipe_draws import draw_recipe, flags
from benchmarks.script_runs.recipe_models import write_pretrained
from harness.judge.verdict import CannotJudge, Outcome, Verdict
from harness.scripts.api import run_comparison
from harness.scripts.comparison import Comparison
from harness.termination import sigterm_interrupts

AT_A_TIME = 2
RECIPES = "benchmarks.script_runs.recipes"
_TORCHS = ("ddp", "zero-redundancy", "fsdp", "fsdp2", "hsdp", "tp")
_DEEPSPEEDS = (*(f"deepspeed{stage}" for stage in range(4)), "offload2", "offload3")
_COLOSSALS = ("colossalai1", "colossalai2", "gemini")
_WHOLE_TENSORS = ("ddp", "fsdp2", "hsdp")
_TWO_IN_FP16 = ("muon", "fp16")

# It draws a comparison from a generator, its seed, and a folder for its files.
Family = Callable[[random.Random, int, str], Comparison]


def _python(*words: object) -> str:
    return shlex.join([sys.executable, "-m", *map(str, words)])


def _recipe(draw: random.Random, seed: int, folder: str) -> Comparison:
    """It also writes the files that the recipe starts from."""
    recipe = draw_recipe(draw, Path(folder))
    if pretrained := recipe.baseline.get("pretrained"):
        write_pretrained(pretrained, recipe.baseline["inputs"], recipe.baseline["width"], seed)
    if recipe.earlier:
        earlier = [sys.executable, "-m", RECIPES, *flags(recipe.earlier)]
        subprocess.run(earlier, check=True, stdout=subprocess.DEVNULL, timeout=600)
    return Comparison(
        command=" && ".join(_python(RECIPES, *flags(launch)) for launch in recipe.launches),
        baseline=_python(RECIPES, *flags(recipe.baseline)),
        backend="gloo",
    )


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


def draw_data_parallel(draw: random.Random, seed: int, folder: str) -> Comparison:
    (family,) = draw.choices([_recipe, _loop, _trainer], [85, 12, 3])
    return family(draw, seed, folder)


def _verdict_of(family: Family, seed: int) -> Verdict | None:
    draw = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        comparison = family(draw, seed, folder)
        try:
            result = run_comparison(comparison)
        except CannotJudge as error:
            print(f"{seed}: no verdict: {comparison.repeat}\n{error}", flush=True)
            return None
    verdict = result.verdict
    summary = f"{result.engine}, {result.precision}, {verdict.closest:.2f}"
    print(f"{seed}: {summary if verdict.outcome is Outcome.AGREES else result}", flush=True)
    return verdict


def measure(family: Family, seeds: Iterable[int]) -> None:
    """On Ctrl-C or SIGTERM, it counts the runs that had ended by then."""
    verdicts = []
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        try:
            with sigterm_interrupts():
                for run in as_completed([pool.submit(_verdict_of, family, seed) for seed in seeds]):
                    verdicts.append(run.result())
        except KeyboardInterrupt:
            print("Stopped early. The runs under way will end, and are not counted.")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            print(_summary(verdicts), flush=True)


def _summary(verdicts: list[Verdict | None]) -> str:
    counts = Counter(verdict.outcome if verdict else Outcome.CANNOT_JUDGE for verdict in verdicts)
    closest = max((v.closest for v in verdicts if v and v.outcome is Outcome.AGREES), default=0)
    return (
        f"{len(verdicts)} runs: {counts[Outcome.AGREES]} agree, {counts[Outcome.DIVERGES]} diverge,"
        f" {counts[Outcome.CANNOT_JUDGE]} cannot be judged;"
        f" the closest agreement came to {closest:.2f} of its bound"
    )
