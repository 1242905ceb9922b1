"""What can go wrong with ranks, other than an exception in the code that they run."""


class RanksError(Exception):
    """The base of this module's errors. Never an ``AssertionError``: nothing was judged."""


class RankDied(RanksError):
    """A rank crashed, was killed, or exited before it reported."""


class RanksTimedOut(RanksError):
    """Some rank did not finish in time. The message holds the stacks."""


class RankMisbehaved(RanksError):
    """A rank left a process running, or destroyed or fell out of step with its group."""


class BackendUnavailable(RanksError):
    """This machine cannot run the backend that was asked for. The message says why."""


class NotEnoughDevices(RanksError):
    """This machine, or these nodes, cannot hold the call's ranks."""


class NodesParted(RanksError):
    """Under torchrun, another node died or went another way."""


class PreloadFailed(RanksError):
    """A module that the ranks need could not be imported."""


class CannotPickle(RanksError):
    """A function, an argument or a return value cannot be copied between processes."""
