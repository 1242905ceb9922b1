"""The known bugs that a script's divergence looks like. Few of a script's settings are known."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from harness.engines.trainers import TRAINERS
from harness.judge.verdict import Finding
from harness.ledger import asking
from harness.ledger.bugs import Bug
from harness.ledger.fitting import fitting_races, named
from harness.ledger.signature import Signature
from harness.scripts.result import ScriptResult

# By what a script's model was seen to be under: our name for that, and a trainer's.
_ENGINES = {
    "DDP": ("ddp", "ddp"),
    "ZeroRedundancyOptimizer": ("zero-redundancy", ""),
    "FSDP": ("fsdp", "fsdp"),
    "FSDP2": ("fsdp2", "fsdp2"),
    "FSDP2 with tensor parallelism": ("fsdp2", ""),
    "tensor parallelism": ("fsdp2", ""),
    "ColossalAI ZeRO": ("colossalai-zero", ""),
    "ColossalAI Gemini": ("colossalai-gemini", ""),
    **{f"DeepSpeed ZeRO-{stage}": ("deepspeed", f"deepspeed{stage}") for stage in range(4)},
}


def fitting_script(bugs: Iterable[Bug], result: ScriptResult) -> tuple[str, ...]:
    bugs, lines = list(bugs), dict[str, str | None]()
    for bug in bugs:
        for engine, known in _candidates(result):
            meeting = asking.meeting(bug, known) if engine in bug.engines else None
            if not meeting or bug.its_library not in result.versions:
                continue
            # A wide range of sizes says little where the bug's conditions are in doubt too.
            symptoms = {f.quantity for f in result.verdict.findings if bug.names(f)}
            is_sure = meeting.needs == ({},) or engine in TRAINERS or len(symptoms) > 1
            telling = [s for s in bug.signatures if is_sure or (s.factor and not s.size)]
            if any(_fits(bug, telling, finding) for finding in result.verdict.findings):
                needs = asking.in_words(meeting.needs, bug.situations)
                line = named(bug, result.versions[bug.its_library])
                lines[bug.id] = line and line + f" (it needs {needs})" * bool(needs)
    return (*filter(None, lines.values()), *fitting_races(bugs, result.verdict.findings))


def _candidates(result: ScriptResult) -> Iterator[tuple[str, dict[str, Any]]]:
    engine, strategy = _ENGINES.get(result.engine, ("", ""))
    known = {"precision": result.precision, "world_size": result.ranks, "backend": result.backend}
    yield engine, known | ({"stage": int(strategy[-1])} if engine == "deepspeed" else {})
    if trainer := result.trainer or "accelerate" * ("accelerate" in result.versions):
        yield trainer, known | {"strategy": strategy}


def _fits(bug: Bug, signatures: Iterable[Signature], finding: Finding) -> bool:
    # A signature's steps are those of our own cases.
    # Where its numbers are a wide range that any noise would fit, it names a cause too.
    own = [
        replace(s, steps=())
        for s in signatures
        if s.speaks_of(finding) and (s.factor or s.size) and s.cause in finding.cause
    ]
    fits = (any(signature.fits(finding, mark) for signature in own) for mark in finding.marks)
    return bug.names(finding) and bool(finding.marks) and all(fits)
