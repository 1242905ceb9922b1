"""Measures coverage on the ranks whenever the parent does, into files that `combine` takes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def parents_arguments() -> dict[str, Any] | None:
    control = sys.modules.get("coverage.control")  # a user's own coverage.py has none
    current = control.Coverage.current() if control else None
    if current is None:
        return None
    config = current.config
    return {
        "data_file": os.path.abspath(config.data_file),
        "config_file": config.config_file or False,
        "branch": config.branch,
        "source": config.source,
        "source_pkgs": config.source_pkgs,
        "include": config.run_include,
        "omit": config.run_omit,
    }


@contextmanager
def measured(arguments: dict[str, Any] | None) -> Iterator[None]:
    """Saved after each call, since a rank may be killed at any time after it."""
    if arguments is None:
        yield
        return
    import coverage

    measurement = coverage.Coverage(data_suffix=True, **arguments)
    # They speak of this one call, where they would mean something only of the whole run.
    quiet = ["no-data-collected", "module-not-imported", "module-not-measured", "already-imported"]
    measurement.set_option("run:disable_warnings", quiet)
    measurement.start()
    try:
        yield
    finally:
        measurement.stop()
        measurement.save()
