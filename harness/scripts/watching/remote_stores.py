"""Stops a run before it writes to an object store or another remote file system.

Such a write cannot be taken back, and it cannot be skipped either, since a later launch may read
it. Reads go through. It needs no torch, which may not have been imported yet.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from harness.scripts.watching.refusing import refuse

_LOCAL = {"file", "local", "memory"}
# These write through another file system, which is guarded if it is remote.
_WRAPPERS = {
    "asyncwrapper", "blockcache", "cached", "filecache", "simplecache",
    "dir", "generic", "reference", "tar", "zip",
}  # fmt: skip
# Each method of fsspec that writes, and the position of the path that it writes to.
_WRITES = {
    "rm": 0, "rm_file": 0, "rmdir": 0, "touch": 0, "pipe": 0, "pipe_file": 0, "merge": 0,
    "put": 1, "put_file": 1, "copy": 1, "cp_file": 1, "mv": 1, "mv_file": 1,
}  # fmt: skip


def guard_fsspec(spec: Any) -> None:
    """Each file system is guarded as it is made, since each class has methods of its own."""
    metaclass = type(spec.AbstractFileSystem)
    make = metaclass.__call__

    def make_guarded(kind: Any, *args: Any, **kwargs: Any) -> Any:
        system = make(kind, *args, **kwargs)
        # fsspec hands out the same instance again for the same arguments.
        if _is_remote(system) and "_is_guarded" not in vars(system):
            _guard(system)
        return system

    metaclass.__call__ = make_guarded


def guard_botocore(endpoint: Any) -> None:
    """Every request of boto3, aiobotocore and the `aws` command in Python passes through here."""
    make_request = endpoint.Endpoint.make_request

    @functools.wraps(make_request)
    def make_reading_request(self: Any, operation_model: Any, request_dict: Any) -> Any:
        reads = (
            request_dict["method"] in ("GET", "HEAD")
            or operation_model.name == "SelectObjectContent"
        )
        if operation_model.service_model.service_name == "s3" and not reads:
            _refuse_write(request_dict["url"].partition("?")[0])
        return make_request(self, operation_model, request_dict)

    endpoint.Endpoint.make_request = make_reading_request


def _is_remote(system: Any) -> bool:
    # A wrapper's instance reports the protocol of what it wraps, so the class is asked first.
    protocols = type(system).protocol
    if not isinstance(protocols, str | tuple | list):
        protocols = system.protocol
    names = {protocols} if isinstance(protocols, str) else set(protocols)
    return not names & (_LOCAL | _WRAPPERS)


def _guard(system: Any) -> None:
    system._is_guarded = True
    for name, position in _WRITES.items():
        for variant in (name, f"_{name}"):  # the second is the coroutine
            if hasattr(system, variant):
                setattr(system, variant, functools.partial(_write, system, position))
    for name in ("open", "_open", "open_async"):
        if hasattr(system, name):
            setattr(system, name, functools.partial(_open, system, getattr(system, name)))
    # Scripts make their output folder at the start, and may write nothing in the steps we watch.
    system.mkdir = system.makedirs = lambda *args, **kwargs: None


def _write(system: Any, position: int, /, *args: Any, **kwargs: Any) -> NoReturn:
    if position < len(args):
        path = args[position]
    else:
        path = kwargs.get("rpath") or kwargs.get("path2") or kwargs.get("path", "")
    if isinstance(path, list | tuple | dict):
        path = next(iter(path), "")
    _refuse_write(system.unstrip_protocol(str(path)))


def _open(
    system: Any, open_file: Callable[..., Any], /, path: Any, *args: Any, **kwargs: Any
) -> Any:
    mode = args[0] if args else kwargs.get("mode", "rb")
    if set(mode) & set("wax+"):
        _write(system, 0, path)
    return open_file(path, *args, **kwargs)


def _refuse_write(url: str) -> NoReturn:
    refuse(f"it was about to change {url}, which could not be undone: give it a local folder")
