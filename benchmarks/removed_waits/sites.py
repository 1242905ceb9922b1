"""Finds the waits and `record_stream` calls in an engine's source, without importing it."""

import ast
import collections
import functools
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

METHODS = ("wait", "wait_event", "wait_stream", "synchronize", "record_stream")
#: FSDP calls `record_stream` only through this, so each of its calls is a site.
FSDP_SHIM = "_no_dispatch_record_stream"


class Line(NamedTuple):
    file: str  # from its package on
    number: int


class Site(NamedTuple):
    """It has no line number, so that it keeps its name when the code around it changes."""

    file: str
    function: str
    call: str  # a function's second call of the same text ends in " #2"

    def __str__(self) -> str:
        return f"{self.file}, {self.function}: {self.call}"


@functools.cache
def folder_of(package: str) -> Path:
    """The folder in which the package is installed."""
    spec = importlib.util.find_spec(package)
    assert spec
    assert spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations))).parent


def _full_path(file: str) -> Path:
    return folder_of(file.partition("/")[0]) / file


def _is_a_wait(call: ast.Call) -> bool:
    # DeepSpeed also writes `instrument_w_nvtx(handle.wait)()`.
    called = call.func.args if isinstance(call.func, ast.Call) else [call.func]
    return any(
        getattr(name, "attr", None) in METHODS or getattr(name, "id", None) == FSDP_SHIM
        for name in called
    )


def _waits_under(node: ast.AST, scope: tuple[str, ...]) -> Iterator[tuple[str, ast.Call]]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        scope = (*scope, node.name)
    if isinstance(node, ast.Call) and _is_a_wait(node) and FSDP_SHIM not in scope:
        yield ".".join(scope), node
    for child in ast.iter_child_nodes(node):
        yield from _waits_under(child, scope)


@functools.cache
def sites_of(file: str) -> dict[Site, range]:
    """With the lines that each one spans."""
    sites = {}
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    for function, call in _waits_under(ast.parse(_full_path(file).read_text("utf-8")), ()):
        text = ast.unparse(call)
        seen[function, text] += 1
        if (count := seen[function, text]) > 1:
            text += f" #{count}"
        sites[Site(file, function, text)] = range(call.lineno, (call.end_lineno or call.lineno) + 1)
    return sites


def lines_of(site: Site) -> range:
    return sites_of(site.file)[site]


def site_at(line: Line) -> Site:
    for site, numbers in sites_of(line.file).items():
        if line.number in numbers:
            return site
    raise LookupError(f"{line.file}:{line.number} waits in a way that its source does not show")


def sites_under(paths: Iterable[str]) -> Iterator[Site]:
    """A path that ends in a slash stands for the files that lie directly in that folder."""
    for path in paths:
        if path.endswith("/"):
            files = sorted(path + file.name for file in _full_path(path).glob("*.py"))
        else:
            files = [path] if _full_path(path).exists() else []
        for file in files:
            yield from sites_of(file)
