"""Exit statuses, as `git bisect run` reads them."""

import enum


class Status(enum.IntEnum):
    OK = 0
    DIVERGES = 1
    WRONG_USAGE = 2
    CANNOT_JUDGE = 125
    INTERRUPTED = 130
