"""What a known bug looks like, so that another in the same quantity is not taken for it."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from harness.case import UsageError, require_known
from harness.causes import Cause, all_kinds
from harness.judge.marks import Mark
from harness.judge.verdict import Finding

Range = tuple[float, float]
KEYS = (
    "when",
    "unless",
    "quantity",
    "situation",
    "factor",
    "size",
    "tensors",
    "steps",
    "places",
    "cause",
)
TENSORS_LISTED = 8


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What it leaves out, it does not ask about."""

    when: tuple[Mapping[str, Any], ...] = ({},)  # conditions, as an entry's
    unless: tuple[Mapping[str, Any], ...] = ()
    quantities: tuple[str, ...] = ()
    situations: tuple[str, ...] = ()
    factor: Range | None = None  # without a size, nothing else may be wrong
    size: Range | None = None
    tensors: tuple[str, ...] = ()  # patterns, as for files
    steps: tuple[int, ...] = ()
    places: tuple[str, ...] = ()  # the two of a race
    # For a user's script: the kind that its likely cause must be of, and some of the details.
    cause: Cause | None = None

    def speaks_of(self, finding: Finding) -> bool:
        if finding.race or self.places:
            race = finding.race and replace(finding.race, repeats=())  # the bug must fit those
            return bool(race and self.places and race.is_between(self.places))
        return not self.quantities or finding.quantity in self.quantities

    def allows_cause(self, finding: Finding) -> bool:
        if self.cause is None:
            return True
        found = finding.diagnosis
        if found is None or found.kind != self.cause.kind:
            return False
        return all(detail in found.details for detail in self.cause.details)

    def fits(self, finding: Finding, mark: Mark) -> bool:
        if not finding.is_in(self.situations) or (self.steps and mark.step not in self.steps):
            return False
        patterns = self.tensors or ("*",)
        if not all(any(fnmatchcase(name, each) for each in patterns) for name in mark.tensors):
            return False
        if self.size and (mark.size is None or not self.size[0] <= mark.size <= self.size[1]):
            return False
        if not self.factor:
            return True
        if mark.factor is None or not (self.size or mark.is_multiple):
            return False
        return self.factor[0] - mark.blur <= mark.factor <= self.factor[1] + mark.blur


def measures_of(table: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Signature` that say how its quantity is wrong, from a ledger's table."""
    for key in table:
        require_known("key of a signature", key, KEYS)
    tensors, steps = (_listed(table.get(key, [])) for key in ("tensors", "steps"))
    if not all(isinstance(name, str) for name in tensors):
        raise UsageError(f"tensors must be names in quotes, not {table['tensors']!r}")
    if not all(type(step) is int for step in steps):
        raise UsageError(f"steps must be whole numbers, not {table['steps']!r}")
    factor, size = (_numbers(key, table[key]) if key in table else () for key in ("factor", "size"))
    return {
        "factor": (factor[0], factor[-1]) if factor else None,
        "size": (0.0, *size)[-2:] if size else None,
        "tensors": tensors,
        "steps": steps,
        "cause": _cause(table["cause"]) if "cause" in table else None,
        "places": _places(table["places"]) if "places" in table else (),
    }


def _cause(value: Any) -> Cause:
    details = dict(value) if isinstance(value, dict) else {"kind": value}
    kind = details.pop("kind", None)
    if not isinstance(kind, str):
        raise UsageError(f"cause must be a kind of cause, or a table with a `kind`, not {value!r}")
    require_known("kind of cause", kind, sorted(all_kinds()))
    return Cause(kind, tuple(details.items()))


def _places(value: Any) -> tuple[str, ...]:
    places = tuple(str(place).strip().replace("\\", "/") for place in _listed(value))
    if len(places) != 2 or not all(re.fullmatch(r".*[^/]:[\w<>]+", place) for place in places):
        raise UsageError(f"places must be two of FILE:LINE or FILE:FUNCTION, not {value!r}")
    return places


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list) else (value,)


def _numbers(key: str, value: Any) -> tuple[float, ...]:
    numbers = _listed(value)
    are_numbers = all(type(number) in (int, float) for number in numbers)
    if not (are_numbers and len(numbers) in (1, 2) and numbers[0] <= numbers[-1]):
        raise UsageError(f"{key} must be a number, or [least, most], not {value!r}")
    return numbers


def to_paste(findings: Sequence[Finding]) -> str:
    """The lines of a ledger entry that excuses just these."""
    quantities = list(dict.fromkeys(finding.quantity for finding in findings))
    tables = [
        "    { " + ", ".join(f"{key} = {text}" for key, text in _table(finding).items()) + " },"
        for finding in findings
    ]
    return "\n".join([f"quantity = {json.dumps(quantities)}", "signature = [", *tables, "]"])


def _table(finding: Finding) -> dict[str, str]:
    if finding.race:
        return {"places": json.dumps(finding.race.places, ensure_ascii=False)}
    marks = finding.marks
    table = {"quantity": json.dumps(finding.quantity), "situation": json.dumps(finding.situation)}
    factors = [mark.factor for mark in marks if mark.factor is not None]
    sizes = [mark.size for mark in marks if mark.size is not None]
    are_multiples = all(mark.is_multiple for mark in marks)
    if len(factors) == len(marks):
        nearest = float(f"{factors[0]:.3g}")
        is_one = all(abs(f - nearest) <= m.blur for f, m in zip(factors, marks, strict=True))
        table["factor"] = f"{nearest}" if is_one and are_multiples else _around(factors)
    if len(sizes) == len(marks) and not are_multiples:
        table["size"] = _around(sizes)
    names = sorted({name for mark in marks for name in mark.tensors})
    if any(names) and len(names) <= TENSORS_LISTED:
        literal = [name.translate({ord(sign): f"[{sign}]" for sign in "[*?"}) for name in names]
        table["tensors"] = json.dumps(literal, ensure_ascii=False)
    return table | {"steps": json.dumps([mark.step for mark in marks])}


def _around(values: Sequence[float]) -> str:
    """With a tenth to spare, for another machine's rounding."""
    least, most = min(values), max(values)
    ends = least - abs(least) / 10 if math.isfinite(least) else least, most + abs(most) / 10
    return f"[{float(f'{ends[0]:.2g}')}, {float(f'{ends[1]:.2g}')}]"
