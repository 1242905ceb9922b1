"""A case and its result, in the form that is stored."""

import dataclasses

from harness.case import Case, UsageError
from harness.checks.result import Result
from harness.checks.runner import command_for, versions_of
from harness.engines.catalog import engine_class
from harness.ranks import describe_devices, resolve_backend
from harness.results.record import Record, Standing, Symptom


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
    record = record_of_case(result.case, Standing(result.verdict.outcome.value), str(result))
    return dataclasses.replace(
        record,
        findings=tuple(dict.fromkeys(finding.quantity for finding in result.verdict.findings)),
        symptoms=tuple(Symptom(f.quantity, f.situation, f.cause) for f in result.verdict.findings),
        doubts=result.verdict.doubts,
        measures=result.verdict.measures,
        versions=result.versions,
        devices=record.devices + "; but here ranks shared a GPU" * result.shares_gpus,
        stand_ins=result.stand_ins,
    )
