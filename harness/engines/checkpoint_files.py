"""Reads state dicts that are kept in several files, as torch's pickles or as safetensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch


def read_files(files: Iterable[Path]) -> dict[Any, Any]:
    return {key: value for file in sorted(files) for key, value in _read(file).items()}


def read_file_or_shards(path: Path) -> dict[Any, Any]:
    """Of a folder, only what its index lists, from the file that it names."""
    if path.is_file():
        return _read(path)
    (index,) = path.glob("*.index.json")
    file_of = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    return {
        key: value
        for name in set(file_of.values())
        for key, value in _read(path / name).items()
        if file_of.get(str(key)) == name
    }


def _read(file: Path) -> dict[Any, Any]:
    if file.suffix != ".safetensors":
        return torch.load(file, "cpu", weights_only=True)
    from safetensors.torch import load_file

    return load_file(file)
