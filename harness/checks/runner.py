"""Takes a case to the ranks, and their traces to the judge."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.building import BuildError
from harness.case import Case, UsageError
from harness.checks import RANK_IMPORTS
from harness.checks.judgeable import require_judgeable
from harness.checks.memory import traits_if_it_fits
from harness.checks.on_rank import RankResult, run_check
from harness.checks.result import Result
from harness.checks.scratch import scratch_folder
from harness.checks.transfer import handed_over
from harness.engines.catalog import engine_class, why_unavailable
from harness.engines.protocol import Engine, refusal_of
from harness.engines.versions import library_version
from harness.judge.decide import decide
from harness.judge.verdict import CannotJudge, Verdict
from harness.ranks import prestart, resolve_backend, run_on_ranks, settings
from harness.workload.finding import function_of, portable_name
from harness.workload.probing import traits_of

MODEL_IMPORTS = "harness.checks.preloaded_models"

# Each is told of every result in this process.
listeners: list[Callable[[Result], None]] = []


class CannotRunHere(CannotJudge):
    """This machine lacks something, and the message says how to get it. A test skips."""


def preload_of(engine_imports: tuple[str, ...], models: bool = True) -> tuple[str, ...]:
    """What ranks import ahead. What all engines share comes first, to be imported only once."""
    return (*RANK_IMPORTS, *([MODEL_IMPORTS] if models else []), *engine_imports)


def start_imports(cases: Iterable[Case]) -> None:
    """Starts the forkservers that these cases will need, without waiting for them."""
    prestart(preload_of(()))
    examples = {}
    for case in cases:
        with contextlib.suppress(UsageError):  # a broken adapter fails its own cases only
            examples[engine_class(case.engine).preload_for(case)] = case
    for imports, case in examples.items():
        if not why_unavailable(engine_class(case.engine), case):
            prestart(preload_of(imports))


def versions_of(engine: type[Engine], case: Case) -> dict[str, str]:
    return {library: library_version(library) for library in (*engine.libraries(case), "torch")}


def command_for(case: Case) -> str:
    command = dataclasses.replace(case, model=portable_name(case.model)).command
    with contextlib.suppress(CannotJudge):  # a model that does not run gets no help
        helped = engine_class(case.engine).help(case, traits_of(case.model, case.full_size))
        command += " --mend" * bool(helped)
    return command + f" --backend {settings.backend}" * (settings.backend != "auto")


def run_case(
    case: Case,
    engine: type[Engine] | None = None,
    *,
    alone: bool = False,
    evaluation_crash: str | None = None,
) -> Result:
    """`alone` says that no other case follows, so nothing is imported for others' sake.

    With the `evaluation_crash` of an earlier attempt, it judges training alone.
    """
    __tracebackhide__ = True
    engine = engine or engine_class(case.engine)
    traits = traits_if_it_fits(case)
    if reason := refusal_of(engine, case, traits):
        raise UsageError(f"{case.engine} refuses this case: {reason}")
    if reason := why_unavailable(engine, case):
        raise CannotRunHere(reason)
    backend = resolve_backend()
    if backend == "gloo" and engine.needs_gpu(case):
        raise CannotRunHere(f"{case.engine} needs a GPU for this case: try --backend emulated")
    require_judgeable(case, traits)
    try:
        engine.prepare(case, backend)
    except BuildError as error:
        raise CannotRunHere(str(error)) from None
    is_transformer = traits.class_name.startswith("transformers.")
    model = function_of(case.model, case.full_size)
    models = not alone or is_transformer
    if not alone:
        prestart(preload_of(()))

    def run(leg: Case, scratch: Path, saved_by: Case | None = None) -> list[RankResult]:
        __tracebackhide__ = True
        return run_on_ranks(
            run_check,
            *(leg, engine, model, traits, scratch, saved_by, evaluation_crash),
            world_size=leg.world_size,
            pool=engine.pool_for(case),
            preload=preload_of(engine.preload_for(case), models),
        )

    with scratch_folder(case) as scratch:
        ranks = run(case, scratch)
        if fault := ranks[0].config_fault:
            raise UsageError(fault)
        verdict = decide([rank.trace for rank in ranks])
        if case.transferred and (folder := handed_over(case, scratch)):
            later = run(case.transferred, folder, saved_by=case)
            verdict = verdict.followed_by(decide([rank.trace for rank in later]))
        elif case.transferred:
            verdict = _noting(
                verdict, "the second leg did not run: the first left it no checkpoint"
            )
    if verdict.findings and traits.draws:
        verdict = _noting(verdict, "the model draws random numbers, if to no effect that was seen")
    for given in engine.help(case, traits):
        verdict = _noting(verdict, f"we helped the engine: {given}")
    versions = versions_of(engine, case)
    if is_transformer:
        versions["transformers"] = library_version("transformers")
    result = Result(
        case=case,
        verdict=verdict,
        backend=backend,
        versions=versions,
        stand_ins=tuple(dict.fromkeys(name for rank in ranks for name in rank.stand_ins)),
        command=command_for(case),
        shares_gpus=any(rank.shares_a_gpu for rank in ranks),
    )
    for listener in listeners:
        listener(result)
    return result


def _noting(verdict: Verdict, note: str) -> Verdict:
    return dataclasses.replace(verdict, notes=(*verdict.notes, note))
