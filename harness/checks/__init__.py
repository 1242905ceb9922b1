"""One file for each check, whose `check(context)` runs on every rank. See `case.CHECKS`."""
