"""What an engine holds or saves, where that is not what its adapter expects."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from harness.judge.verdict import CannotJudge

_HARNESS = Path(__file__).parents[1]
_OF_A_MISSING_PART = (AttributeError, LookupError, FileNotFoundError)


def missing_part(error: Exception) -> str | None:
    """What our code looked for in vain. None where the engine's own code has raised."""
    if not isinstance(error, _OF_A_MISSING_PART):
        return None
    if isinstance(error, FileNotFoundError):
        return f"it has no file {Path(error.filename or str(error)).name}"
    # torch's Module raises for an attribute that its caller has asked for.
    *_, last = (f for f in traceback.extract_tb(error.__traceback__) if f.name != "__getattr__")
    if _HARNESS not in Path(last.filename).parents:
        return None
    return f"it has no entry {error}" if isinstance(error, KeyError) else str(error)


@contextlib.contextmanager
def unexpected_state_refused(engine: str) -> Iterator[None]:
    try:
        yield
    except _OF_A_MISSING_PART as error:
        files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
        reading = any(file.parent.name == "readers" or file.name == "reader.py" for file in files)
        if not reading or not (part := missing_part(error)):
            raise
        raise CannotJudge(
            f"{engine} does not keep its state where it is expected to, so this release of it "
            f"cannot be read: {part}"
        ) from None
