"""From a model's name to its function, without running any of the user's code."""

import dataclasses
import functools
import inspect
import os
from pathlib import Path

from components_to_test.registry import ComponentsFunction, non_distributed_component_funcs
from harness.case import UsageError, in_a_file, require_known
from harness.workload.config_overrides import Reconfigured
from harness.workload.hugging_face import HuggingFaceModel
from harness.workload.model import Model, is_ours
from harness.workload.user_files import FunctionInFile


def function_of(
    name: str, full_size: bool = False, config: tuple[str, ...] = ()
) -> ComponentsFunction:
    """By its name in the registry, as `file.py:function`, or as `hf:NAME_OR_PATH`."""
    function = _function_from(folder_of(name), name, full_size)
    if not config:
        return function
    if isinstance(function, HuggingFaceModel):
        return dataclasses.replace(function, settings=config)
    if not Reconfigured.takes(function):
        raise UsageError(
            f"--model-config is for hf: models and the registry's transformers, not for {name}"
        )
    return Reconfigured(function, config)


def folder_of(name: str) -> str:
    """That which decides what a relative path in the name means."""
    return os.getcwd() if ":" in name else ""


@functools.cache
def _function_from(folder: str, name: str, full_size: bool) -> ComponentsFunction:
    if name.startswith("hf:"):
        return HuggingFaceModel.find(name.removeprefix("hf:"), full_size)
    if name.endswith(".py"):
        raise UsageError(f"name the function that gives the model, as in {name}:FUNCTION")
    if found := in_a_file(name):
        return FunctionInFile.find(Path(found[0]), found[1])
    require_known("model", name, non_distributed_component_funcs.names())
    return non_distributed_component_funcs.get_callable(name)


def find_model(name: str, full_size: bool = False, config: tuple[str, ...] = ()) -> Model:
    return Model(function_of(name, full_size, config))


def is_built_in(name: str) -> bool:
    return ":" not in name and is_ours(function_of(name))


def is_of_transformers(name: str) -> bool:
    """As far as can be told without building it."""
    is_registered = name in non_distributed_component_funcs.names()
    return Reconfigured.takes(function_of(name)) if is_registered else name.startswith("hf:")


def portable_name(name: str) -> str:
    """A name that finds the model in a process where no user's file has registered it."""
    if ":" in name or is_built_in(name):
        return name
    function = function_of(name)
    return f"{inspect.getfile(function)}:{function.__name__}"
