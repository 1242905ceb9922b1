"""A comparison from the command's recording to its result."""

import contextlib
import os

import torch

from harness import emulated
from harness.emulated import races
from harness.judge.verdict import CannotJudge, shortlist
from harness.scripts.comparison import Comparison
from harness.scripts.folder import Forced, Plan, RunFolder
from harness.scripts.judging.beside_baseline import BesideBaseline
from harness.scripts.judging.optimizer_state import judge_optimizer_state
from harness.scripts.judging.replicas import judge_replicas
from harness.scripts.judging.samples import match_of
from harness.scripts.judging.sheet import Sheet
from harness.scripts.judging.updates import judge_updates
from harness.scripts.judging.weights import judge_weights
from harness.scripts.launching import Launcher
from harness.scripts.recording import Recording
from harness.scripts.records import model_of
from harness.scripts.result import ScriptResult

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def judge(comparison: Comparison, folder: RunFolder, launcher: Launcher) -> ScriptResult:
    run, baseline = Recording(folder, "the command"), None
    run.drop_abandoned_steps()
    trained = {model_of(name) for step in run.steps for name in step.before.of}
    sheet = Sheet(trained.pop() if len(trained) == 1 else "")
    judge_replicas(run, sheet)
    gradients = (step.gradient(name) for step in run.taken for name in step.gradients.of)
    if any(step.gradients.of for step in run.taken) and not any(
        g.any() for g in gradients if g is not None
    ):
        sheet.doubt(
            "every gradient is exactly zero, so the script learns nothing: look at its loss"
        )
    if comparison.baseline:
        ours = emulated.variables()["CUDA_VISIBLE_DEVICES"] == os.environ.get(
            "CUDA_VISIBLE_DEVICES"
        )
        may_narrow = comparison.backend == "emulated" and ours
        beside = BesideBaseline(
            run, _Baseline(comparison.baseline, run, launcher, may_narrow), sheet
        )
        beside.judge()
        baseline = beside.baseline
    else:
        what = "the gradient itself, the order of the samples and the hyperparameters"
        sheet.leave_out(what, "as there is no baseline")
    launcher.progress.show("the updates", "replaying")
    judge_weights(run, baseline, sheet)
    judge_updates(run, baseline, judge_optimizer_state(run, baseline, sheet), sheet)
    launcher.progress.end_line()
    _add_notes(run, baseline, sheet)
    for number, race in folder.races():  # one after the last step counts as that step's
        sheet.add_race(run.steps[min(number, len(run.steps)) - 1], race)
    for note in races.notes(comparison.backend):
        sheet.note(note)

    first, processes = run.steps[0].process, run.processes
    dtypes = {dtype for process in processes for dtype in process.dtypes}
    backend = "nccl" if any(process.uses_cuda for process in processes) else "gloo"
    return ScriptResult(
        comparison=comparison,
        verdict=sheet.verdict(),
        backend="emulated" if comparison.backend == "emulated" else backend,
        versions={name: own for process in processes for name, own in process.versions.items()},
        stand_ins=tuple(dict.fromkeys(name for process in processes for name in process.stand_ins)),
        command=comparison.repeat,
        steps=len(run.taken),
        ranks=first.ranks,
        trainer=first.trainer,
        engine=" and ".join(first.engines) or "plain torch",
        precision=next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp64"),
    )


class _Baseline:
    def __init__(self, line: str, run: Recording, launcher: Launcher, may_narrow: bool) -> None:
        """`may_narrow` says that the number of GPUs is our choice, and not the user's."""
        self._line, self._run, self._launcher = line, run, launcher
        self._may_narrow = may_narrow

    def __call__(
        self, purpose: str, jitter: float, draws: dict[int, dict[int, list[int]]]
    ) -> Recording:
        run = self._run
        steps = len(run.steps) + (not run.was_ended)  # to see whether it ends there too
        plan = Plan(
            steps=steps,
            attempts=steps,
            without_dropout=True,
            forced=Forced(run.blobs.folder, run.weights(), jitter),
            seeds=[own.process.seeds for own in run.steps[0].openings.values()],
            draws=draws,
        )
        if self._may_narrow:
            self._may_narrow = False
            with contextlib.suppress(CannotJudge):
                baseline = self._recorded(plan, purpose)
                match = match_of(run.steps[0], baseline.steps[0])
                if match.theirs <= match.ours:
                    return baseline
            # Trainer and Lightning take all the GPUs that there are.
            self._line = f"export CUDA_VISIBLE_DEVICES=0\n{self._line}"
        return self._recorded(plan, purpose)

    def _recorded(self, plan: Plan, purpose: str) -> Recording:
        folder = self._launcher.run(self._line, plan, "the baseline", purpose)
        return Recording(folder, "the baseline")


def _add_notes(run: Recording, baseline: Recording | None, sheet: Sheet) -> None:
    if run.doubt:
        sheet.doubt(run.doubt)
    if run.abandoned:
        sheet.note(f"the resume goes back {run.abandoned} steps, which count as taken again")
    if run.was_ended:
        sheet.leave_out(f"what follows step {len(run.steps)}", "where the command was ended")
    if baseline is None:
        return
    if any(process.had_dropout for own in (run, baseline) for process in own.processes):
        sheet.note("dropout was turned off in both")
    if others := tuple(sorted(baseline.steps[0].opening.started_otherwise)):
        sheet.note(
            f"the initial weights differ from the baseline's ({shortlist(others)}), "
            "so it was given the command's"
        )
