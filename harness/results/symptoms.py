"""The kind of a divergence: how it is stored, and whether two are the same.

A symptom holds its cause twice. The words are for people, and stay as they were printed. The kind
and its details are for `diff` and `bisect`, so that a cause can be reworded between two runs. Only
where one side has nothing but words are the words compared.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from harness.causes import Cause, free_text

# A cause's numbers, such as its factor, are measured, and move a little with the rounding.
TOLERANCE = 0.1
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


class Symptom(NamedTuple):
    quantity: str
    situation: str
    cause: str  # in words
    diagnosis: Cause | None = None

    @classmethod
    def of(cls, quantity: str, situation: str, diagnosis: Cause | None) -> "Symptom":
        return cls(quantity, situation, str(diagnosis or ""), diagnosis)

    def __str__(self) -> str:
        where = f"{self.quantity} ({self.situation})"
        return f"{where}, {self.cause}" if self.cause else where

    def masked_with(self, mask: Callable[[str], str]) -> "Symptom":
        """A cause can quote a user's values, both in its words and in its details."""
        return self._replace(cause=mask(self.cause), diagnosis=_masked(self.diagnosis, mask))

    def to_json(self) -> list[Any]:
        return [self.quantity, self.situation, self.cause, cause_to_json(self.diagnosis)]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Symptom":
        quantity, situation, words, diagnosis = stored
        return cls(str(quantity), str(situation), str(words), cause_from_json(diagnosis))


def shows_all(shown: Sequence[Symptom], sought: Sequence[Symptom]) -> bool:
    return all(any(_are_alike(one, other) for other in shown) for one in sought)


def _are_alike(one: Symptom, other: Symptom) -> bool:
    if (one.quantity, one.situation) != (other.quantity, other.situation):
        return False
    if one.diagnosis and other.diagnosis:
        return _are_close(one.diagnosis, other.diagnosis)
    return _read_alike(one.cause, other.cause)


def _are_close(one: Any, other: Any) -> bool:
    """Compares two causes, or two of their details."""
    if isinstance(one, Cause) and isinstance(other, Cause):
        if one.kind != other.kind:
            return False
        ours, theirs = dict(one.details), dict(other.details)
        # A later release may have given the kind another detail.
        pairs = [(ours[name], theirs[name]) for name in ours if name in theirs]
        if one.is_a(free_text):
            return all(_read_alike(str(a), str(b)) for a, b in pairs)
        return all(_are_close(a, b) for a, b in pairs)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_close, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=TOLERANCE)
    return bool(one == other)


def _read_alike(one: str, other: str) -> bool:
    ours, theirs = _NUMBER.split(one), _NUMBER.split(other)  # words, number, words, ...
    if ours[::2] != theirs[::2]:
        return False
    numbers = zip(ours[1::2], theirs[1::2], strict=True)
    return all(_are_close(float(a), float(b)) for a, b in numbers)


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, Cause):
        details = tuple((name, _masked(detail, mask)) for name, detail in value.details)
        return Cause(value.kind, details)
    if isinstance(value, tuple | list):
        return tuple(_masked(item, mask) for item in value)
    if value is None or isinstance(value, int | float):
        return value
    return mask(str(value))


def cause_to_json(cause: Cause | None) -> dict[str, Any] | None:
    if cause is None:
        return None
    details = {name: _detail_to_json(detail) for name, detail in cause.details}
    return {"kind": cause.kind, "details": details}


def cause_from_json(stored: dict[str, Any] | None) -> Cause | None:
    if stored is None:
        return None
    details = dict(stored["details"]).items()
    return Cause(str(stored["kind"]), tuple((name, _detail_from_json(v)) for name, v in details))


def _detail_to_json(detail: Any) -> Any:
    if isinstance(detail, Cause):
        return cause_to_json(detail)
    if isinstance(detail, tuple | list):
        return [_detail_to_json(item) for item in detail]
    if isinstance(detail, float) and not math.isfinite(detail):
        return {"number": str(detail)}  # JSON has no inf and no NaN
    if detail is None or isinstance(detail, int | float):
        return detail
    return str(detail)


def _detail_from_json(stored: Any) -> Any:
    if isinstance(stored, dict):
        return float(stored["number"]) if "number" in stored else cause_from_json(stored)
    if isinstance(stored, list):
        return tuple(map(_detail_from_json, stored))
    return stored
