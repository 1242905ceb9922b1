"""A case and its result, in the form that is stored, with the command that repeats it."""

import contextlib
import dataclasses

from harness.case import Case, UsageError
from harness.engines.catalog import engine_class
from harness.engines.declarations import Declarations
from harness.engines.versions import library_version
from harness.judge.verdict import CannotJudge
from harness.ranks import describe_devices, resolve_backend, settings
from harness.results.record import Record, Standing
from harness.run.result import Result
from harness.workload.finding import portable_name
from harness.workload.probing import traits_of


def versions_of(engine: type[Declarations], case: Case) -> dict[str, str]:
    return {library: library_version(library) for library in (*engine.libraries(case), "torch")}


def command_for(case: Case) -> str:
    command = dataclasses.replace(case, model=portable_name(case.model)).command
    with contextlib.suppress(CannotJudge):  # a model that does not run gets no help
        if engine_class(case.engine).help(case, traits_of(*case.model_key)):
            command += " --mend"
    if settings.backend != "auto":
        command += f" --backend {settings.backend}"
    return command


def record_of_case(case: Case, outcome: Standing, message: str = "") -> Record:
    """For a case that reached no verdict."""
    try:
        command, versions = command_for(case), versions_of(engine_class(case.engine), case)
    except (UsageError, ImportError):  # its model or its adapter is what is missing
        command, versions = case.command, {}
    config = case.engine_config
    return Record(
        id=case.id,
        typed_id="" if case.typed_id == case.id else case.typed_id,
        outcome=outcome,
        message=message,
        case=vars(case) | {"options": dict(case.options), "engine_config": config and str(config)},
        command=command,
        versions=versions,
        backend=resolve_backend(),
        devices=describe_devices(),
    )


def record_of_result(result: Result) -> Record:
    return result.filled_in(record_of_case(result.case, Standing.UNFINISHED))
