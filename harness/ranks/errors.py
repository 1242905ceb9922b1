"""What can go wrong with ranks, other than an exception in the code that they run."""


class RanksError(Exception):
    """The base of this module's errors. Never an ``AssertionError``: nothing was judged."""


class RankDied(RanksError):
    """A rank crashed, was killed, or exited before it reported."""


class RanksTimedOut(RanksError):
    """Some rank did not finish in time. The message holds the stacks."""


class RankMisbehaved(RanksError):
    """A rank flooded its output or left a process running."""


class NotEnoughDevices(RanksError):
    """NCCL needs a GPU for each rank, and there are fewer."""


class PreloadFailed(RanksError):
    """A module that the ranks need could not be imported."""


class CannotPickle(RanksError):
    """A function, an argument or a return value cannot be copied between processes."""
