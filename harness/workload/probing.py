"""Finds a model's traits, once. A user's model may need a GPU, so it runs on a rank."""

import contextlib
import functools
import logging

import torch

from components_to_test.registry import ComponentsFunction
from harness.case import UsageError
from harness.judge.verdict import CannotJudge
from harness.ranks import (
    DistEnv,
    PreloadFailed,
    RankDied,
    RanksTimedOut,
    prestart,
    run_on_ranks,
    settings,
)
from harness.workload import PROBE_IMPORTS, TRANSFORMERS
from harness.workload.determinism import make_comparable
from harness.workload.finding import folder_of, function_of, is_built_in, is_of_transformers
from harness.workload.model import Model
from harness.workload.out_of_memory import is_out_of_memory, lack_of_memory
from harness.workload.probes import probe
from harness.workload.size import TooLarge, affordable_elements
from harness.workload.threads import on_cores
from harness.workload.traits import ModelTraits
from harness.workload.user_files import described

# No case's clock runs yet, and the weights may have to be downloaded.
TIMEOUT = 3600.0

# transformers imports DeepSpeed whatever the engine, and a verdict says itself where it ran.
logging.getLogger("DeepSpeed").addFilter(lambda line: "accelerator to" not in line.getMessage())

_known: dict[tuple[str, str, bool, tuple[str, ...], str], ModelTraits] = {}


class ModelFails(CannotJudge):
    """In its own code, before any engine has touched it."""

    missing: str | None = None  # the module that it could not import, if that is why


def traits_of(
    name: str,
    full_size: bool = False,
    config: tuple[str, ...] = (),
    most_elements: int | None = None,
) -> ModelTraits:
    """Raises `TooLarge` for a model of more than `most_elements`, without running it."""
    key = folder_of(name), name, full_size, config, settings.backend
    if key not in _known:
        function = function_of(name, full_size, config)
        if is_built_in(name) and most_elements is None:
            found = _probed_here(name, function)
        else:
            found = _probed_on_a_rank(name, function, most_elements or affordable_elements())
        if isinstance(found, Exception):
            raise found
        _known[key] = found
    return _known[key]


@functools.cache
def _probed_here(name: str, function: ComponentsFunction) -> ModelTraits | Exception:
    with on_cores(1):  # on a tiny model, more spend their time waiting for each other
        return _probed(DistEnv(0, 1, torch.device("cpu"), "gloo"), name, function, None)


def _probed_on_a_rank(
    name: str, function: ComponentsFunction, most_elements: int
) -> ModelTraits | Exception:
    """Each model gets a new rank, so the server imports transformers once for all of them."""

    def probe_with(preload: tuple[str, ...]) -> ModelTraits | Exception:
        return run_on_ranks(
            _probed,
            name,
            function,
            most_elements,
            world_size=1,
            preload=preload,
            timeout=max(settings.timeout, TIMEOUT),
            fresh=True,
        )[0]

    try:
        if is_of_transformers(name):
            prestart(PROBE_IMPORTS)  # the server with transformers is a fork of this one
            # If transformers is missing or broken, the model's own import says so below.
            with contextlib.suppress(PreloadFailed):
                return probe_with((*PROBE_IMPORTS, TRANSFORMERS))
        return probe_with(PROBE_IMPORTS)
    except (RankDied, RanksTimedOut) as error:
        return _failure(name, str(error))


def _probed(
    env: DistEnv, name: str, function: ComponentsFunction, most_elements: int | None
) -> ModelTraits | Exception:
    make_comparable(env.device)
    try:
        return probe(Model(function), env.device, most_elements)
    except (UsageError, CannotJudge, TooLarge) as error:
        failure: Exception = error
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            return lack_of_memory(error, f"running {name} without any engine")
        failure = _failure(name, described(error))
        failure.missing = error.name if isinstance(error, ModuleNotFoundError) else None
    said = str(failure).lower()
    if env.device.type == "cpu" and ("cuda" in said or "nvidia" in said):
        hint = "It asks for a GPU, and ran on the CPU: --backend emulated gives it one"
        failure.args = (f"{failure}. {hint}",)
    return failure


def _failure(name: str, problem: str) -> ModelFails:
    hint = ". Its config may be at fault: try --full-size, or mend it with --model-config"
    hint *= name.startswith("hf:")
    return ModelFails(f"{name} does not train in plain torch, without any engine: {problem}{hint}")
