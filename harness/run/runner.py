"""Takes a case to the ranks, and their traces to the judge."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.building import BuildError
from harness.case import Case, UsageError, spell
from harness.emulated import races
from harness.engines.catalog import engine_class, why_unavailable
from harness.engines.declarations import refusal_of
from harness.engines.protocol import Engine
from harness.engines.versions import library_version
from harness.judge.verdict import CannotJudge, Finding, Verdict
from harness.ranks import prestart, resolve_backend, run_on_ranks
from harness.run.imports import for_one_case, for_the_matrix
from harness.run.judgeable import require_judgeable
from harness.run.judging import verdict_of_traces
from harness.run.memory import traits_if_it_fits
from harness.run.on_rank import CheckRequest, RankResult, run_check
from harness.run.records import command_for, record_of_result, versions_of
from harness.run.result import Result, announce
from harness.run.scratch import scratch_folder
from harness.training.transfer import handed_over
from harness.workload.finding import function_of


class CannotRunHere(CannotJudge):
    """This machine lacks something, and the message says how to get it. A test skips."""


class LacksOptions(CannotRunHere):
    def __init__(self, engine: type[Engine], case: Case, options: Sequence[str]) -> None:
        asked = ", ".join(f"{name}={spell(case.options[name])}" for name in options)
        release = f"{engine.library} {library_version(engine.library)}"
        super().__init__(f"not in these releases: {release} lacks {asked}")
        self.options = options


def start_imports(cases: Iterable[Case]) -> None:
    """Starts the forkservers that these cases will need, without waiting for them."""
    prestart(for_the_matrix())
    examples = {}
    for case in cases:
        with contextlib.suppress(UsageError):  # a broken adapter fails its own cases only
            examples[engine_class(case.engine).preload_for(case)] = case
    for imports, case in examples.items():
        if not why_unavailable(engine_class(case.engine), case):
            prestart(for_the_matrix(imports))


def run_case(
    case: Case,
    engine: type[Engine] | None = None,
    *,
    alone: bool = False,
    evaluation_crash: str | None = None,
    sought: Finding | None = None,
    announces: bool = True,
    loose_beside: bool = False,
) -> Result:
    """`alone` says that no other case follows, so nothing is imported for others' sake.

    With the `evaluation_crash` of an earlier attempt, it judges training alone. With a
    finding that is `sought`, it ends at that step, with the first wrong module in its verdict.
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
    model = function_of(*case.model_key)
    imports = engine.preload_for(case)
    preload = for_one_case(imports, is_transformer) if alone else for_the_matrix(imports)
    if not alone:
        prestart(for_the_matrix())

    def run(leg: Case, scratch: Path, saved_by: Case | None = None) -> list[RankResult]:
        __tracebackhide__ = True
        request = CheckRequest(
            case=leg,
            engine=engine,
            model=model,
            traits=traits,
            scratch=scratch,
            saved_by=saved_by,
            evaluation_crash=evaluation_crash,
            sought=sought,
            loose_beside=loose_beside,
        )
        return run_on_ranks(
            run_check,
            request,
            world_size=leg.world_size,
            pool=engine.pool_for(case),
            preload=preload,
        )

    with scratch_folder(case) as scratch:
        ranks = run(case, scratch)
        if fault := ranks[0].config_fault:
            raise UsageError(fault)
        if lacked := ranks[0].lacked_options:
            raise LacksOptions(engine, case, lacked)
        verdict = verdict_of_traces([rank.trace for rank in ranks])
        if case.transferred and (folder := handed_over(case, scratch)):
            later = run(case.transferred, folder, saved_by=case)
            verdict = verdict.followed_by(verdict_of_traces([rank.trace for rank in later]))
        elif case.transferred:
            verdict = _noting(
                verdict, "the second leg did not run: the first left it no checkpoint"
            )
    if verdict.findings and traits.draws:
        verdict = _noting(verdict, "the model draws random numbers, if to no effect that was seen")
    for given in engine.help(case, traits):
        verdict = _noting(verdict, f"we helped the engine: {given}")
    for note in races.notes(backend):
        verdict = _noting(verdict, note)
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
    if announces:
        announce(lambda: record_of_result(result))
    return result


def _noting(verdict: Verdict, note: str) -> Verdict:
    return dataclasses.replace(verdict, notes=(*verdict.notes, note))
