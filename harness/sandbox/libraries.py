"""Lets a Python in the sandbox look at installed libraries without stopping for the tracer.

Importing torch asks after their files 25,000 times, which would add half to its time. Those calls
only read, and the filter lets them by if they name a descriptor that an absolute path ignores.
"""

import functools
import importlib._bootstrap_external as importing
import os
import stat
from typing import Any

UNTRACED = 0x5CA1AB1E  # that descriptor
CHANGED = "libraries-changed"  # among a sandbox's files, once its command has written to one


def is_in_a_library(path: str) -> bool:
    return path.startswith("/") and ("-packages/" in path or "/lib/python3" in path)


def skip_the_tracer(folder: str) -> None:
    """Until the command installs or patches a library, which only the tracer can show."""
    changed = os.path.join(folder, "files", CHANGED)
    path_stat, realpath = importing._path_stat, os.path.realpath  # type: ignore[attr-defined]
    real_folder = functools.lru_cache(maxsize=None)(realpath)

    def stat_for_importing(path: str) -> os.stat_result:
        if is_in_a_library(path):
            try:
                os.stat(changed, dir_fd=UNTRACED)
            except FileNotFoundError:
                return os.stat(path, dir_fd=UNTRACED)
        return path_stat(path)

    # `inspect` resolves the path of every module, one folder at a time.
    @functools.wraps(realpath)
    def resolve(filename: Any, **options: Any) -> Any:
        if type(filename) is str and filename.endswith(".py") and is_in_a_library(filename):
            try:
                is_a_file = stat.S_ISREG(os.lstat(filename, dir_fd=UNTRACED).st_mode)
            except OSError:
                is_a_file = False
            if is_a_file:
                parent, name = os.path.split(filename)
                return os.path.join(real_folder(parent), name)
        return realpath(filename, **options)

    importing._path_stat = stat_for_importing  # type: ignore[attr-defined]
    os.path.realpath = resolve
