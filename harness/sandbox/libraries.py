"""Lets a Python in the sandbox look at installed libraries without stopping for the tracer.

Importing torch asks after their files 25,000 times, which would add half to its time. Those calls
only read, and the filter lets them by if they name a descriptor that an absolute path ignores. It
never lets an `open` by that could write, so a mistake here could show an old file, but change none.
"""

import functools
import importlib._bootstrap_external
import os
import stat
from typing import Any

UNTRACED = 0x5CA1AB1E  # that descriptor
CHANGED = "libraries-changed"  # among a sandbox's files, once its command has written to one


def is_in_a_library(path: str) -> bool:
    return path.startswith("/") and ("-packages/" in path or "/lib/python3" in path)


def skip_the_tracer(folder: str) -> None:
    """Until the command installs or patches a library, which only the tracer can show."""
    marker = os.path.join(folder, "files", CHANGED)
    importing: Any = importlib._bootstrap_external
    traced_stat = importing._path_stat
    traced_get_data = importing.FileLoader.get_data
    traced_exists = os.path.exists
    traced_realpath = os.path.realpath

    def is_unchanged(path: Any) -> bool:
        """Whether it is a library's, and as it really is."""
        if type(path) is not str or not is_in_a_library(path) or "/../" in path:
            return False
        try:
            os.stat(marker, dir_fd=UNTRACED)
        except FileNotFoundError:
            return True
        return False

    def path_stat(path: str) -> os.stat_result:
        if is_unchanged(path):
            return os.stat(path, dir_fd=UNTRACED)
        return traced_stat(path)

    def get_data(loader: Any, path: str) -> bytes:
        if is_unchanged(path) and path.endswith(".pyc"):
            with open(os.open(path, os.O_RDONLY, dir_fd=UNTRACED), "rb", buffering=0) as file:
                return file.read()
        return traced_get_data(loader, path)

    def kind_of(path: Any) -> int | None:
        """The type of a library's file or folder. None if only the tracer can tell."""
        try:
            if is_unchanged(path):
                return stat.S_IFMT(os.lstat(path, dir_fd=UNTRACED).st_mode)
        except (OSError, ValueError):
            pass
        return None

    # `inspect` asks whether each module's file exists, and resolves its path a folder at a time.
    @functools.wraps(traced_exists)
    def exists(path: Any) -> bool:
        return kind_of(path) == stat.S_IFREG or traced_exists(path)

    @functools.cache
    def real_folder(path: str) -> str:
        parent, name = os.path.split(path)
        if name not in ("", ".", "..") and kind_of(path) == stat.S_IFDIR:
            return os.path.join(real_folder(parent), name)
        return traced_realpath(path)

    @functools.wraps(traced_realpath)
    def realpath(filename: Any, **options: Any) -> Any:
        if kind_of(filename) == stat.S_IFREG:
            parent, name = os.path.split(filename)
            return os.path.join(real_folder(parent), name)
        return traced_realpath(filename, **options)

    importing._path_stat = path_stat
    importing.FileLoader.get_data = get_data
    os.path.exists = exists
    os.path.realpath = realpath
