"""What a rank raises to end a case with words for the user, and how the parent gets them."""

import re
from pathlib import Path

from harness.masking import masked
from harness.ranks.diagnosis import rank_faults


def said_by_a_rank(error: BaseException, kind: type[Exception]) -> str | None:
    """The message of the first cause, if that is of this kind."""
    faults = rank_faults(error)
    if not faults or not faults[0].is_instance_of(kind):
        return None
    return masked(faults[0].text.rpartition(f"{kind.__name__}: ")[2])


def without_our_frames(traceback: str) -> str:
    """The engine's and the model's own frames are what its user can act on."""
    ours = re.escape(str(Path(__file__).parents[1]))
    return re.sub(rf'(?m)^  File "{ours}/.*\n(    .*\n)*', "", traceback)
