"""What nodes send each other arrives whole, and what they read runs no code."""

import json
import math
import os
import pickle
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

from harness import spawn
from harness.judge.trace import Figure, Moment, Trace
from harness.ranks import NodesParted, plain_data, settings
from harness.ranks.nodes import Meeting, Nodes
from harness.workload.size import TooLarge


def sent(value):
    return plain_data.loads(plain_data.dumps(value))


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, -math.inf, math.nan, 1j, "\udc80é", b"\xff", Path("a/b")],
        {("tuple", 1): {2}, 3: frozenset(), "list": ["dict"]},
        Trace(1, [(Moment(1, "a"), [Figure("b", "c", 0.1)])], earlier=Trace(0)),
        [Meeting.AFTER_A_TEST, TooLarge(5), FileNotFoundError("gone"), KeyError(1)],
        [numpy.float32(1.5), numpy.arange(6).reshape(2, 3).T, torch.half, torch.device("cpu")],
        [torch.tensor(1.5), torch.ones(0, 2), torch.tensor([True]), torch.tensor([1j]).conj()],
        [torch.arange(6).bfloat16().reshape(2, 3).T, torch.arange(4)[::2], torch.arange(4)[::4]],
    ],
)
def test_a_value_arrives_as_it_was(value):
    assert repr(sent(value)) == repr(value)


def test_records_keep_their_attributes():
    trace = Trace(0)
    trace.added = "later"
    assert sent(trace).added == "later"
    assert sent(TooLarge(5)).elements == 5


@pytest.mark.parametrize("value", [print, torch.nn.ReLU(), numpy.array([print])])
def test_other_values_are_not_sent(value):
    with pytest.raises((TypeError, ValueError), match=r"not plain data|Object arrays"):
        plain_data.dumps(value)


@dataclass
class Scratch:
    folder: str

    def __del__(self):
        os.rmdir(self.folder)


@pytest.mark.parametrize(
    "message",
    [
        ["dataclass", "this", "Anything"],
        ["dataclass", "os", "mkdir", "made"],
        ["dataclass", __name__, "Scratch", "made"],
        ["exception", "pathlib", "Path", ["tuple"], ["dict"]],
        ["dtype", "load"],
    ],
)
def test_a_message_names_only_records_that_are_known(message):
    with pytest.raises(ValueError, match=r"not imported|not plain data|is no exception"):
        plain_data.loads(zlib.compress(json.dumps(message).encode()))
    assert "this" not in sys.modules


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def node_and_stranger(rank, world_size, port, path):
    if rank == 1:
        store, *_ = next(dist.rendezvous("env://"))
        dist.PrefixStore("shardcheck/run/0", store).set("0/1", pickle.dumps(MakesAFolder(path)))
        return None
    os.environ.update(TORCHELASTIC_RUN_ID="run", TORCHELASTIC_RESTART_COUNT="0")
    os.environ.update(GROUP_WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
    (node := Nodes()).join()
    try:
        node.gather(None)
    except NodesParted as error:
        return str(error)


def test_a_pickle_in_the_store_is_not_opened(tmp_path):
    with settings.overridden(backend="gloo", timeout=120):
        said, _ = spawn(node_and_stranger, 2, path=tmp_path / "made")
    assert not (tmp_path / "made").exists()
    assert "cannot read what came in the name of node 1" in said
