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
    """The engine's and the model's own frames are what its user can act on.

    A traceback that has no others gives way to the place where it ended.
    """
    package = Path(__file__).parents[1]
    file = rf"{re.escape(str(package.parent))}/(?P<file>{package.name}/[^\"]*)"
    frame = rf'  File "{file}", line (?P<line>\d+)\b.*\n(?:    .*\n)*'
    all_ours = rf"(?m)^Traceback \(most recent call last\):\n(?:{frame})+(?P<error>\S.*)"
    shortened = re.sub(all_ours, r"\g<error> (at \g<file>:\g<line>)", traceback)
    return re.sub(f"(?m)^{frame}", "", shortened)
