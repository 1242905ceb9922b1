"""Values as JSON, for a channel that strangers can write to, where a pickle would run their code.

Reading imports no module by name and calls no constructor that a message names. It fills in
records: dataclasses, named tuples, enums and exceptions, of classes that this process has already.
"""

import dataclasses
import enum
import io
import json
import sys
import zlib
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def dumps(value: Any) -> bytes:
    """Raises `TypeError` for what is not plain data."""
    # Records repeat their class's name, and torch's store takes only 8 MiB at once.
    return zlib.compress(json.dumps(_flat(value)).encode(), level=1)


def loads(data: bytes) -> Any:
    return _built(json.loads(zlib.decompress(data)))


def _flat(value: Any) -> Any:
    """A scalar as it is, and all else as a list that begins with its kind."""
    import numpy
    import torch

    def tagged(kind: str, *parts: Any) -> list[Any]:
        return [kind, *map(_flat, parts)]

    owner = type(value).__module__, type(value).__qualname__
    match value:
        case enum.Enum():
            return tagged("enum", *owner, value.name)
        case None | int() | float() | str():
            return value
        case bytes():
            return tagged("bytes", b64encode(value).decode())
        case complex():
            return tagged("complex", value.real, value.imag)
        case Path():
            return tagged("path", str(value))
        case tuple() if hasattr(value, "_fields"):
            return tagged("namedtuple", *owner, *value)
        case dict():
            return tagged("dict", *value.items())
        case BaseException():
            return tagged("exception", *owner, value.args, vars(value))
        case torch.dtype() | torch.device():
            return tagged(type(value).__name__, str(value).removeprefix("torch."))
        case torch.Tensor():
            elements = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            raw = elements.view(torch.uint8).numpy()
            return tagged("tensor", raw, value.dtype, value.shape, value.device)
        case numpy.ndarray() | numpy.generic():
            numpy.save(file := io.BytesIO(), value, allow_pickle=False)
            return tagged("array", file.getvalue(), isinstance(value, numpy.generic))
    if dataclasses.is_dataclass(type(value)):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return tagged("dataclass", *owner, getattr(value, "__dict__", {}) | fields)
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return tagged(name, *value)
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _built(flat: Any) -> Any:
    import numpy
    import torch

    if not isinstance(flat, list):
        return flat
    match [_built(part) for part in flat]:
        case [kind, *items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](items)
        case ["dict", *items]:
            return dict(items)
        case ["bytes", text]:
            return b64decode(text)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["path", text]:
            return Path(text)
        case ["dtype", name] if isinstance(dtype := vars(torch)[name], torch.dtype):
            return dtype
        case ["device", name]:
            return torch.device(name)
        case ["tensor", raw, dtype, shape, device]:
            tensor = torch.empty(shape, dtype=dtype)
            tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
            return tensor.to(device)
        case ["array", data, is_scalar]:
            array = numpy.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            return array[()] if is_scalar else array
        case [kind, str(module), str(name), *parts]:
            return _record(kind, _known_class(module, name), parts)
    raise ValueError(f"{flat!r:.80} is not plain data")


def _record(kind: str, owner: Any, parts: list[Any]) -> Any:
    if kind == "enum" and issubclass(owner, enum.Enum):
        return owner[parts[0]]
    if kind == "namedtuple" and issubclass(owner, tuple) and len(owner._fields) == len(parts):
        return tuple.__new__(owner, parts)
    if kind == "exception" and issubclass(owner, BaseException):
        error = (OSError if issubclass(owner, OSError) else BaseException).__new__(owner)
        error.args, attributes = parts
        vars(error).update(attributes)
        return error
    if kind == "dataclass" and dataclasses.is_dataclass(owner):
        record = object.__new__(owner)  # type: ignore[arg-type]
        (attributes,) = parts
        for field in dataclasses.fields(owner):  # which may be slots
            object.__setattr__(record, field.name, attributes.pop(field.name))
        if attributes:
            vars(record).update(attributes)
        return record
    raise ValueError(f"{owner.__qualname__} is no {kind}")


def _known_class(module: str, name: str) -> type:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # a module's __getattr__ may import
    if not isinstance(found, type):
        raise ValueError(f"this process has not imported a class {module}.{name}")
    if hasattr(found, "__del__"):  # which would act on whatever the fields were given
        raise ValueError(f"a {name} is not plain data")
    return found
