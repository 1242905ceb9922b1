"""The driver of `compare`: from the command's recording, through the checkers, to a result."""

from collections.abc import Iterator
from itertools import chain

import torch

from harness.checkers.asked_engines import axes_by_hand, engine_of
from harness.checkers.base import Compared, Context, Doubt, Need, Note, NotJudged, Required, Result
from harness.checkers.effect import doubting_guesses
from harness.checkers.feeding import can_run, run_checkers, verdict_of
from harness.checkers.registry import CHECKERS
from harness.emulated import races
from harness.events.recording import Recording
from harness.events.records import NO_MODULE, model_prefix
from harness.events.steps import Ended, Step
from harness.judge.verdict import CannotJudge
from harness.placing.renaming import until_another_layout
from harness.scripts.baseline import read_recording
from harness.scripts.command import CommandRun
from harness.scripts.comparison import Comparison
from harness.scripts.deriving.choosing import ChosenBaseline
from harness.scripts.launching import Launcher
from harness.scripts.placed_results import as_far_as_confirmed, without_a_baseline
from harness.scripts.result import ScriptResult

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def judge(comparison: Comparison, command: CommandRun, launcher: Launcher) -> ScriptResult:
    run = until_another_layout(read_recording(command.folder))
    require_judgeable(run)
    is_emulated = comparison.backend == "emulated"
    chosen = ChosenBaseline(comparison, run, command, launcher)
    baseline = chosen.runs
    run, of_the_layout = (baseline.command, []) if baseline else without_a_baseline(run)
    context = Context(
        run,
        baseline,
        steps_asked_for=comparison.steps,
        is_emulated=is_emulated,
        enter_sandbox=launcher.enter_a_sandbox,
    )
    ended = Ended(
        was_stopped=command.folder.is_finished(),
        saved_files=tuple(command.saved_files),
        unreached=command.unreached,
        unreached_trains=command.unreached_trains,
    )
    results = results_of([*run.events(), ended], context, chosen)
    launcher.progress.end_line()
    results += of_the_layout
    if launcher.has_used_other_nodes:
        results = _without_blame_for_a_resume(results, run)
    results += map(Note, (*races.notes(comparison.backend), *launcher.notes))

    # A race after the last step counts as that step's.
    found_races = [
        (run.steps[min(number, len(run.steps)) - 1].moment, race)
        for number, race in command.folder.races()
    ]
    first, processes = run.steps[0].process, run.processes
    dtypes = {dtype for process in processes for dtype in process.dtypes}
    backend = "nccl" if any(process.uses_cuda for process in processes) else "gloo"
    settings = {repr(s): s for process in processes for s in process.engine_settings}
    both = processes + (baseline.run.processes if baseline else [])
    if baseline and baseline.placement:
        results = as_far_as_confirmed(results, baseline.placement, baseline.run)
    return ScriptResult(
        comparison=comparison,
        derived_baselines=tuple(map(comparison.masked, chosen.lines)),
        verdict=verdict_of(_with_short_names(results, run), first.world_size, found_races),
        backend="emulated" if is_emulated else backend,
        versions={name: v for process in processes for name, v in process.versions.items()},
        stand_ins=tuple(dict.fromkeys(name for process in processes for name in process.stand_ins)),
        command=comparison.repeat,
        steps=len(run.taken),
        ranks=first.world_size,
        trainer=first.trainer,
        engine=engine_of(run.steps[0]),
        engine_settings=tuple(settings.values()),
        launches=tuple(_what_ran(step) for step in run.steps if step.number == 1 or step.resumes),
        precision=next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), "fp64"),
        uses_tf32=any(process.uses_tf32 for process in both),
    )


def results_of(
    events: list[object], context: Context, chosen: ChosenBaseline | None = None
) -> list[Result]:
    """Of all checkers, and of what the run itself has to say."""
    run = context.run
    results: list[Result] = []
    if left_out := [kind.subject for kind in CHECKERS if not can_run(kind, context)]:
        *firsts, last = left_out
        subjects = f"{', '.join(firsts)} and {last}" if firsts else last
        results.append(NotJudged(subjects, "as there is no baseline"))
    # Once this process is in a sandbox it can start no baseline, so those checkers come last.
    sandboxed = [kind for kind in CHECKERS if Need.SCRIPTS_CODE in kind.needs]
    others = [kind for kind in CHECKERS if kind not in sandboxed]
    by_checker = {kind: run_checkers([kind], events, context) for kind in others}
    results += chosen.reviewed(by_checker, context) if chosen else chain(*by_checker.values())
    results += run_checkers(sandboxed, events, context)
    runs = [run, context.baseline.run] if context.offers(Need.BASELINE) else [run]
    results = doubting_guesses(results, runs)
    if run.doubt:
        results.append(Doubt(run.doubt))
    if run.abandoned:
        note = f"the resume goes back {run.abandoned} steps, which count as taken again"
        results.append(Note(note))
    return results


def require_judgeable(run: Recording) -> None:
    """Refuses the runs in which a checker would take a correct script for a wrong one."""
    for step in run.taken:
        has_unheld = any(began.with_gradient - run.trained for began in step.began.values())
        if has_unheld and any(model_prefix(name).startswith(NO_MODULE) for name in step.gradients):
            raise CannotJudge(
                "the optimizer steps copies of the model's parameters, which cannot be read if a "
                "library shards the model, or if another optimizer holds the parameters themselves"
            )


def _without_blame_for_a_resume(results: list[Result], run: Recording) -> list[Result]:
    """Each node has its own sandbox, so a resume may have missed what another node had saved."""
    resume = next((step.number for step in run.steps if step.resumes), len(run.steps) + 1)
    doubt = Doubt(
        "something is wrong after the resume, but no node saw the files that the others had "
        "written: test the resume on one machine"
    )

    def is_in_doubt(result: Result) -> bool:
        if isinstance(result, Compared):
            return result.moment.step >= resume and not result.figure.passes
        return False

    return [doubt if is_in_doubt(result) else result for result in results]


def _with_short_names(results: list[Result], run: Recording) -> list[Result]:
    """If only one of the script's models trains, its prefix is left off the names of tensors."""
    prefixes = {model_prefix(name) for name in run.trained}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""

    def shortened() -> Iterator[Result]:
        for result in results:
            if isinstance(result, Compared):
                figure = result.figure._replace(tensor=result.figure.tensor.removeprefix(prefix))
                yield result._replace(figure=figure)
            elif isinstance(result, Required):
                yield result._replace(names=[name.removeprefix(prefix) for name in result.names])
            else:
                yield result

    return list(shortened()) if prefix else results


def _what_ran(step: Step) -> str:
    ranks = step.process.world_size
    engine = engine_of(step)
    if engine in ("plain torch", "DDP", "FSDP", "FSDP2") and (axes := axes_by_hand(step)):
        engine += f" with its own {' and '.join(axes)} parallelism"
    return f"{engine} on {ranks} {'rank' if ranks == 1 else 'ranks'}"
