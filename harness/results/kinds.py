"""Whether two divergences are of one kind."""

import math
import re
from collections.abc import Sequence

from harness.results.record import Symptom

# A cause's figures, such as its factor, are measured, and move a little with the rounding.
TOLERANCE = 0.1
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def shows_all(shown: Sequence[Symptom], sought: Sequence[Symptom]) -> bool:
    return all(any(_are_alike(one, other) for other in shown) for one in sought)


def _are_alike(one: Symptom, other: Symptom) -> bool:
    ours, theirs = _NUMBER.split(one.cause), _NUMBER.split(other.cause)  # words, figure, words, ...
    if (one.quantity, one.situation, ours[::2]) != (other.quantity, other.situation, theirs[::2]):
        return False
    figures = zip(ours[1::2], theirs[1::2], strict=True)
    return all(math.isclose(float(a), float(b), rel_tol=TOLERANCE) for a, b in figures)
