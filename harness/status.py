"""Exit statuses, as `git bisect run` reads them."""

import enum


class Status(enum.IntEnum):
    OK = 0
    DIVERGES = 1
    FAILED = 1  # of what is no case
    WRONG_USAGE = 2
    CANNOT_JUDGE = 125
    INTERRUPTED = 130
