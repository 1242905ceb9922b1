"""Names a result and says what is wrong with it, in the words of those who train models."""

import dataclasses
import re
from collections.abc import Iterator

from harness.case import Case, spell, typed_path
from harness.report.faults import faults_of
from harness.report.items import Item, is_a_run
from harness.results.faults import IN_A_TEST, Fault
from harness.results.record import Record, Standing

SUMMARY_LENGTH = 300
_MODULE_OF_AN_ERROR = re.compile(
    r"torch[\w.]+ProcessRaisedException: |\bharness\.[a-z_.]+(?=[A-Z])"
)
_CHECKS = {
    "numerics": "training steps",
    "overflow": "overflow handling",
    "checkpoint": "save and resume",
    "compare": "training script",
}
_SETTINGS = {
    "accumulate": "accumulation {}",
    "clip": "clipping at {}",
    "recompute": "activation checkpointing",
    "optimizer": "{} optimizer",
    "two_groups": "two parameter groups",
    "schedule": "LR schedule",
    "checkpoint_form": "{} checkpoint",
    "resume_world_size": "resumed on {} ranks",
    "engine_config": "{}",
    "steps": "{} steps",
}
_APART = ("model", "engine", "options", "check", "precision", "world_size", "unmended")
_DEFAULTS = {f.name: f.default for f in dataclasses.fields(Case) if f.name not in _APART}
_SITUATIONS = {
    "training": "",
    "evaluating": "in evaluation",
    "after evaluating": "after an evaluation pass",
    "scale grows": "when the loss scale grows",
    "overflow": "which overflows",
    "after overflow": "after an overflow",
    "saving": "in the checkpoint",
    "loading": "after loading a checkpoint",
    "resuming": "after resuming from a checkpoint",
    "after the transfer": "after loading the checkpoint in another setup",
}
_SUBJECTS = {
    "race": "A race between streams",
    "replicas": "Ranks disagree",
    "overflow": "Wrong handling of overflow",
    "skipped step": "Wrong skipping of a step",
    "frozen parameter": "A frozen parameter is mishandled",
    "unused parameter": "An unused parameter is mishandled",
}
_LAST_WORDS = {"masters": "master weights", "step": "step count", "moments": "optimizer moments"}


def counted(count: int, words: str) -> str:
    return f"{count:,} {words.format(s='' if count == 1 else 's')}"


def check_of(record: Record) -> str:
    check = str(record.case.get("check", ""))
    return _CHECKS.get(check, check)


def title_of(record: Record) -> tuple[str, str]:
    """Its main part, and what tells it from its like."""
    case = record.case
    if is_a_run(record):
        return "The whole run", record.id.partition(", ")[2]
    if not case:
        file, _, test = record.id.partition("::")
        return (test, file) if test else (record.id, "")
    if case.get("check") == "compare":
        return record.id, check_of(record)
    parts = (typed_path(str(case.get(key, ""))) for key in ("engine", "model", "precision"))
    return " · ".join(parts), ", ".join(_settings(record))


def _settings(record: Record) -> Iterator[str]:
    case = record.case
    yield check_of(record)
    if isinstance(options := case.get("options"), dict):
        yield from (f"{name}={spell(value)}" for name, value in options.items())
    if isinstance(ranks := case.get("world_size"), int):
        yield counted(ranks, "rank{s}")
    for name, default in _DEFAULTS.items():
        value = case.get(name, default)
        if isinstance(value, list | tuple):
            yield from map(str, value)
        elif value != default:
            plain = name if value is True else f"{name}={{}}"
            yield _SETTINGS.get(name, plain).format(value)


def headline_of(fault: Fault) -> str:
    if fault.situation == "assert_agrees":
        return f"Wrong {fault.quantity} in call {fault.step} of assert_agrees"
    if fault.situation == IN_A_TEST:
        return "A race between streams"
    *first, last = fault.quantity.split(" ")
    plain = " ".join(["Wrong", *first, _LAST_WORDS.get(last, last)])
    when = _SITUATIONS.get(fault.situation, fault.situation)
    subject = _SUBJECTS.get(fault.quantity, plain)
    if fault.situation == "start":
        return f"{subject} before the first step"
    headline = f"{subject} at step {fault.step}"
    return f"{headline}, {when}" if when else headline


def summary_of(item: Item) -> str:
    """One line, which a result that passes does not need."""
    record = item.record
    if item.is_missing:
        return "It ran before, and has no result now."
    if record.left_over:
        return f"The latest run left it out. On {record.time[:10]}: {record.outcome.value}."
    if record.outcome is Standing.UNFINISHED:
        if is_a_run(record):
            return "The run was killed, or is still going. Tests that it did not reach are missing."
        return "The run was killed in this test, or is still in it."
    if record.stale_ledger:
        return "A known bug was expected here and did not show. It may have been fixed."
    if record.is_sound:
        return ""
    if faults := faults_of(record):
        text = headline_of(faults[0])
        if faults[0].cause:
            text += f": {faults[0].cause}"
    else:
        text = record.doubts[0] if record.doubts else _gist(record.message)
    return text if len(text) <= SUMMARY_LENGTH else f"{text[:SUMMARY_LENGTH]}…"


def _gist(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    errors = [line.removeprefix("E").strip() for line in lines if line.startswith("E ")]
    reasons = [line.removeprefix("because: ") for line in lines if line.startswith("because: ")]
    gist = next(iter(errors or reasons or lines), "")
    if gist.startswith("_pytest.outcomes.XFailed"):  # the bug is described on its own
        return "It fails, as was expected."
    return _MODULE_OF_AN_ERROR.sub("", gist)
