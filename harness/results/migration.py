"""Brings a result that an earlier release stored up to today's format, as it is read.

Format 1 names no run, and has neither symptoms nor doubts. Format 2 has each cause in words only.
All results of format 1, and the early ones of format 2, hold their findings only as the verdict
that was printed. No other module needs to know any of this.
"""

import re
from typing import Any

from harness.results.faults import Fault

# How those releases printed a verdict. These patterns do not follow today's wording.
_FIRST = re.compile(
    r"^  first bad: (.+) at step (\d+) \((.+)\), seen on ranks? (\d+(?:, \d+)*)$", re.M
)
_ALSO = re.compile(r"^  also: (.+)$", re.M)
_HEADLINE = re.compile(r"(?:^|, )(.+?) at step (\d+) \((.+?)\)")
_CAUSE = re.compile(r"^  likely cause: (.+)$", re.M)
_MODULE = re.compile(r"^  first module: (.+)\n +(.+)$", re.M)


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] < 2:
        stored = _from_format_1(stored)
    if stored["format"] < 3:
        stored = _from_format_2(stored)
    return stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    unnamed_run = {"backend": stored.get("backend", "")}
    return {"run": unnamed_run, **stored, "lists_doubts": False, "format": 2}


def _from_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    message, symptoms = stored.get("message", ""), stored.get("symptoms", ())
    changes: dict[str, Any] = {"format": 3, "symptoms": [[*symptom, None] for symptom in symptoms]}
    if not stored.get("faults") and stored["outcome"] == "diverges":
        causes = {(quantity, situation): cause for quantity, situation, cause in symptoms}
        changes["faults"] = [fault.to_json() for fault in _printed_faults(message, causes)]
    if not stored.get("first_module") and (module := _MODULE.search(message)):
        changes["first_module"] = module.groups()
    return stored | changes


def _printed_faults(message: str, causes: dict[tuple[str, str], str]) -> list[Fault]:
    """A verdict prints the cause of its first fault only. The others are looked up in `causes`."""
    first, cause = _FIRST.search(message), _CAUSE.search(message)
    if not first:
        return []
    quantity, step, situation, ranks = first.groups()
    faults = [
        Fault(
            quantity=quantity,
            situation=situation,
            step=int(step),
            cause=cause[1] if cause else "",
            ranks=tuple(map(int, ranks.split(", "))),
            has_size="\n  error: " in message,
        )
    ]
    for line in _ALSO.findall(message):
        for quantity, step, situation in _HEADLINE.findall(line):
            words = causes.get((quantity, situation), "")
            faults.append(Fault(quantity, situation, int(step), cause=words))
    return faults
