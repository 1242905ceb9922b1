"""The ``--dist-*`` flags."""

import argparse
from pathlib import Path
from typing import Any

import pytest


def has_flags(parsed: argparse.Namespace) -> bool:
    """Whether any leaves its default."""
    for flag, keywords in _FLAGS.items():
        default = keywords.get("default")
        if getattr(parsed, flag[2:].replace("-", "_"), default) != default:
            return True
    return False


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardcheck", "distributed tests (shardcheck)")
    for flag, keywords in _FLAGS.items():
        group.addoption(flag, **keywords)


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, as in 1/4")
    return int(index), int(count)


def _world_size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _switch(purpose: str) -> dict[str, Any]:
    return {"action": "store_true", "default": False, "help": purpose}


def _value(metavar: str, kind: Any, purpose: str) -> dict[str, Any]:
    return {"metavar": metavar, "type": kind, "help": purpose}


def _values(metavar: str, kind: Any, purpose: str) -> dict[str, Any]:
    return {"action": "append", "default": [], **_value(metavar, kind, purpose)}


_FLAGS: dict[str, dict[str, Any]] = {
    "--dist-backend": {
        "choices": ("auto", "nccl", "gloo", "emulated"),
        "help": "auto (the default) is nccl where there are GPUs, and else gloo on the CPU; "
        "emulated takes the GPU code paths without a GPU",
    },
    "--dist-tier": {
        "choices": ("smoke", "full", "nightly"),
        "default": "smoke",
        "help": "how much of the matrix to run (default: smoke)",
    },
    "--dist-timeout": _value(
        "SECONDS", _seconds, "for each test or spawn; a marker's own wins (default: 300)"
    ),
    "--dist-torchrun": _value(
        "N",
        _world_size,
        "run each test on N ranks, as `torchrun --nproc-per-node N -m pytest` does",
    ),
    "--dist-fresh": _switch("start new ranks for every test"),
    "--dist-require": _switch("fail the run if a dist test is skipped, or if ranks share a GPU"),
    "--dist-share-gpus": _switch("under --dist-require, accept ranks that share a GPU"),
    "--dist-accept-skip": _values(
        "TEXT", str, "under --dist-require, accept the skips whose reason holds this text"
    ),
    "--dist-debug": _value(
        "RANK", int, "with -s: open pdb on this rank at breakpoint() and at an exception"
    ),
    "--dist-max-world-size": _value(
        "N", _world_size, "deselect the dist tests that need more ranks, and count them"
    ),
    "--dist-shard": _value(
        "I/N", _shard, "run the I-th of N even parts of the selected tests, counting from 1"
    ),
    "--dist-models": _values("FILE", Path, "a file that registers models, to add to the matrix"),
    "--dist-models-only": _switch("run only the matrix's cases of those models"),
    "--dist-ledger": _values("FILE", Path, "a TOML file of known bugs, to add to the ledger"),
    "--dist-results": _value("DIR", Path, "store each verdict in this folder"),
    "--dist-store-all": _switch("with --dist-results, store the tests that start no ranks too"),
    "--dist-row": _value("NAME", str, "name this environment in those results"),
}
