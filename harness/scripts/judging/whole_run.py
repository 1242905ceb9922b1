"""A comparison from the command's recording to its result."""

import os

import torch

from harness import emulated
from harness.emulated import races
from harness.scripts.command import CommandRun
from harness.scripts.comparison import Comparison
from harness.scripts.judging import launches
from harness.scripts.judging.baseline_runs import BaselineRuns
from harness.scripts.judging.beside_baseline import BesideBaseline
from harness.scripts.judging.initial_weights import judge_initial_weights
from harness.scripts.judging.optimizer_state import judge_optimizer_state
from harness.scripts.judging.replicas import judge_replicas
from harness.scripts.judging.sheet import Sheet
from harness.scripts.judging.unjudged import name_unjudged
from harness.scripts.judging.updates import judge_updates
from harness.scripts.judging.weights import judge_weights
from harness.scripts.launching import Launcher
from harness.scripts.recording import Recording
from harness.scripts.records import model_of
from harness.scripts.result import ScriptResult

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def judge(comparison: Comparison, command: CommandRun, launcher: Launcher) -> ScriptResult:
    run, baseline, runs = Recording(command.folder, "the command"), None, None
    launches.drop_abandoned_steps(run)
    trained = {model_of(name) for step in run.steps for name in step.before.of}
    sheet = Sheet(trained.pop() if len(trained) == 1 else "", run.steps[0].process.ranks)
    is_emulated = comparison.backend == "emulated"
    uses_cuda = any(process.uses_cuda for process in run.processes)
    launches.judge_launches(run, command, is_emulated or uses_cuda, sheet)
    judge_replicas(run, sheet)
    _require_a_gradient(run, sheet)
    if comparison.baseline:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        may_narrow = is_emulated and visible == emulated.variables()["CUDA_VISIBLE_DEVICES"]
        runs = BaselineRuns(comparison.baseline, run, launcher, may_narrow)
        beside = BesideBaseline(run, runs, sheet, on_gpus=uses_cuda and not is_emulated)
        baseline = beside.baseline
        judge_initial_weights(run, baseline, runs, sheet)
        beside.judge(comparison.steps)
    else:
        what = (
            "the gradient itself, the initial weights, the order of the samples "
            "and the hyperparameters"
        )
        sheet.leave_out(what, "as there is no baseline")
    judge_weights(run, baseline, runs, sheet)

    launcher.progress.show("the updates", "replaying")
    optimizers = (
        o for step in run.taken for r in step.ranks.values() for o in r.optimizers.values()
    )
    if any(optimizer.stock is None for optimizer in optimizers):
        launcher.enter_a_sandbox()  # the replay imports the script's modules, and runs its code
    judge_updates(run, baseline, judge_optimizer_state(run, baseline, sheet), sheet)
    launcher.progress.end_line()

    name_unjudged(run, baseline, command, sheet)
    if run.doubt:
        sheet.doubt(run.doubt)
    if run.abandoned:
        sheet.note(f"the resume goes back {run.abandoned} steps, which count as taken again")
    for number, race in command.folder.races():  # one after the last step counts as that step's
        sheet.add_race(run.steps[min(number, len(run.steps)) - 1], race)
    for note in (*races.notes(comparison.backend), *launcher.notes):
        sheet.note(note)

    first, processes = run.steps[0].process, run.processes
    dtypes = {dtype for process in processes for dtype in process.dtypes}
    backend = "nccl" if uses_cuda else "gloo"
    return ScriptResult(
        comparison=comparison,
        verdict=sheet.verdict(),
        backend="emulated" if is_emulated else backend,
        versions={name: own for process in processes for name, own in process.versions.items()},
        stand_ins=tuple(dict.fromkeys(name for process in processes for name in process.stand_ins)),
        command=comparison.repeat,
        steps=len(run.taken),
        ranks=first.ranks,
        trainer=first.trainer,
        engine=launches.engine_of(run.steps[0]),
        engine_settings=first.engine_settings,
        launches=launches.what_ran(run),
        precision=next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp64"),
        uses_tf32=any(p.uses_tf32 for each in (run, baseline or run) for p in each.processes),
    )


def _require_a_gradient(run: Recording, sheet: Sheet) -> None:
    gradients = (step.gradient(name) for step in run.taken for name in step.gradients.of)
    has_gradients = any(step.gradients.of for step in run.taken)
    if has_gradients and not any(g.any() for g in gradients if g is not None):
        sheet.doubt(
            "every gradient is exactly zero, so the script learns nothing: look at its loss"
        )
