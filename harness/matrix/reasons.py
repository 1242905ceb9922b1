"""Why a tier holds a case.

The fields of `Case` are the command's flags and the stored format, so a reason is not one of
them. It is paired with its case at the moment that the case is chosen.
"""

from enum import Enum
from typing import NamedTuple

from harness.case import Case


class Purpose(Enum):
    """The values are the names that docs/matrix.md explains."""

    DEFAULTS = "defaults"
    COMBINATIONS = "combinations"
    REPEAT = "repeat"
    CHECKPOINT_ROUTE = "checkpoint route"
    ONE_SETTING = "one setting"
    REGRESSION = "regression"


class Reason(NamedTuple):
    purpose: Purpose
    detail: str

    def __str__(self) -> str:
        return f"{self.purpose.value}: {self.detail}"


class ChosenCase(NamedTuple):
    case: Case
    reason: Reason
