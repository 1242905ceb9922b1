"""The table through which a baseline's ranks find the command's samples and noise."""

from pathlib import Path

from msgspec import Struct

from harness.events import log
from harness.events.records import Kept
from harness.scripts.folder import RunFolder


class Piece(Struct, frozen=True):
    """Some rows of one of the command's batches or micro-batches."""

    kept: list[Kept]  # the tensors that go with all of its rows
    row_count: int
    rows: list[int]


class Portion(Struct, frozen=True):
    """What one of the baseline's batches or micro-batches is given."""

    pieces: list[Piece]
    replaced_row_count: int  # how many rows it would have had
    # It rests on a guess at how sequences were cut, or at which stage's pass is which.
    is_guessed: bool = False

    @property
    def row_count(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)


class GivenSamples(Struct, frozen=True):
    kinds: frozenset[str]  # of `Kept`, which are to be replaced
    # By rank, and by the number of a DataLoader's batch.
    batches: dict[int, dict[int, Portion]] = {}
    # By rank, by step, and by the number of a micro-batch in that step.
    micro_batches: dict[int, dict[int, dict[int, Portion]]] = {}

    def write_to(self, folder: RunFolder, name: str) -> str:
        """`folder` is the one that has the tensors. Returns the path."""
        folder.write(name, log.encode(self))
        return str(folder.path / name)

    @classmethod
    def read(cls, path: Path) -> "GivenSamples":
        return log.decode(path.read_bytes(), cls)
