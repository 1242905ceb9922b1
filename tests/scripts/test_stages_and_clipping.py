"""What a rank makes of several pipeline stages, and of several calls that clip."""

import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from harness.engines.layouts import layout_of
from harness.engines.torch import pipelining
from harness.scripts.watching.clipping import Clipping
from harness.scripts.watching.models import Models


@dataclass(eq=False)
class Stage:
    submod: nn.Module
    stage_index: int
    num_stages: int = 4
    group: object = "the pipeline's ranks"


@pytest.fixture
def build(monkeypatch):
    """Lists stages as the hook on torch's does."""
    monkeypatch.setattr(pipelining, "known_stages", [])
    monkeypatch.setattr(pipelining, "ranks_in", lambda group: (0, 1))
    alive = []

    def build(module, index):
        alive.append(Stage(module, index))
        pipelining.known_stages.append(weakref.ref(alive[-1]))
        return module

    return build


def layer(name):
    return nn.ModuleDict({name: nn.Linear(2, 2, bias=False)})


def first_names(model):
    names = layout_of(model.root).reader.first_names()
    return {model.name_of(name): model.name_of(first) for name, first in names.items()}


def test_stages_are_one_model_though_the_uncut_one_is_still_there(build):
    whole = nn.Sequential(layer("embedding"), layer("middle"), layer("head"))
    whole[2].head.weight = whole[0].embedding.weight
    models, last, first = Models(), build(whole[2], 3), build(whole[0], 0)
    build(first, 0)  # for an evaluation
    model = models.of(last)
    assert models.of(first) is model
    assert model.is_all_in(last)
    assert first_names(model) == dict.fromkeys(
        ["embedding.weight", "head.weight"], "embedding.weight"
    )
    assert layout_of(model.root).groups.pipeline == (0, 1)


def test_stages_that_renumber_their_layers_do_not_collide(build):
    first, _ = build(layer("0"), 0), build(layer("0"), 2)
    assert list(first_names(Models().of(first))) == ["0.weight", "stage2.0.weight"]


def test_a_second_pipeline_is_a_second_model(build):
    student = [build(layer(name), index) for name, index in (("a", 0), ("b", 2))]
    teacher = [build(layer(name).requires_grad_(False), i) for name, i in (("a", 0), ("b", 2))]
    models = Models()
    assert list(first_names(models.of(student[0]))) == ["a.weight", "b.weight"]
    assert list(first_names(models.of(teacher[1]))) == ["frozen1.a.weight", "frozen1.b.weight"]


@pytest.mark.parametrize(
    ("calls", "seen"),
    [
        ([(0, 0.3), (1, 0.3)], pytest.approx(0.3)),  # one norm, and a call for each mesh
        ([(0, 0.3), (1, 0.4)], None),  # each by its own norm
        ([(0, 0.3), (0, 0.3)], None),  # the same gradient twice
    ],
)
def test_clipping_in_several_calls(calls, seen):
    clipping, parameters = Clipping(), [nn.Parameter(torch.ones(size)) for size in (3, 5)]
    for parameter in parameters:
        parameter.grad = torch.linspace(1, 2, len(parameter))
    for index, factor in calls:
        with clipping.measured([parameters[index]]):
            parameters[index].grad *= factor
    assert clipping.take() == seen
