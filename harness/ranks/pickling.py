"""Copies values between processes: plain pickle, so tensors travel by value."""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from harness.ranks import source_modules
from harness.ranks.errors import CannotPickle
from harness.ranks.source_modules import MAIN_ON_RANKS, SourceModule


@dataclass
class Parcel:
    """A pickle, and the modules whose functions and classes it names."""

    data: bytes
    modules: list[SourceModule]

    def open(self) -> Any:
        for module in self.modules:
            source_modules.load(module)
        return pickle.loads(self.data)


def pack(value: Any, parts: Mapping[str, Any]) -> Parcel:
    """Pickle ``value``. If that fails, blame the one of its labelled ``parts`` that fails alone."""
    try:
        return _pack(value)
    except Exception as error:
        require_picklable(parts)
        raise CannotPickle(f"the call cannot be copied to the ranks: {error}") from error


def require_picklable(parts: Mapping[str, Any]) -> None:
    for label, part in parts.items():
        try:
            _pack(part)
        except Exception as error:
            hint = ". Define it at the top level of a file." if type(part) is FunctionType else ""
            raise CannotPickle(
                f"{label} cannot be pickled, so it cannot be copied to the ranks: {error}{hint}"
            ) from None


def load_result(data: bytes) -> Any:
    return _ResultUnpickler(io.BytesIO(data)).load()


def _pack(value: Any) -> Parcel:
    buffer = io.BytesIO()
    pickler = _ModuleRecordingPickler(buffer)
    pickler.dump(value)
    return Parcel(buffer.getvalue(), [module for module in pickler.modules.values() if module])


class _ModuleRecordingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.modules: dict[str, SourceModule | None] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
            # A decorator without functools.wraps: its result goes by the name of what it wraps.
            for inner in _enclosed_functions(value, set()):
                if getattr(sys.modules.get(inner.__module__), inner.__name__, None) is value:
                    self._record(inner.__module__)
                    return _module_attribute, (inner.__module__, inner.__name__)
        elif isinstance(value, FunctionType | type):
            self._record(value.__module__)
        return NotImplemented

    def _record(self, name: str) -> None:
        if name not in self.modules:
            self.modules[name] = source_modules.locate(name)
        if name == "__main__" and self.modules[name] is None:
            raise pickle.PicklingError("it was defined in an interactive session, not in a file")


def _enclosed_functions(function: FunctionType, seen: set[int]) -> Iterator[FunctionType]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            inner = cell.cell_contents
            if isinstance(inner, FunctionType) and id(inner) not in seen:
                seen.add(id(inner))
                yield inner
                yield from _enclosed_functions(inner, seen)


def _module_attribute(module: str, name: str) -> Any:
    return getattr(sys.modules[module], name)


class _ResultUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module == MAIN_ON_RANKS else module, name)
