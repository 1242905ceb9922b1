"""Train one model under one engine beside DDP, and say whether they agree."""

import argparse
import dataclasses
import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.case import (
    CHECKPOINT_FORMS,
    CHECKS,
    COMPILED,
    INITS,
    JUDGES,
    OPTIMIZERS,
    OWN,
    PRECISIONS,
    RESUMES,
    Case,
    UsageError,
    files_in,
    full_path,
    model_name,
)
from harness.engines.catalog import declarations_of
from harness.judge.verdict import CannotJudge
from harness.ranks import BackendUnavailable, RanksError, settings
from harness.ranks.config import BACKEND_HELP, BACKENDS
from harness.ranks.nodes import nodes
from harness.results.record import Record, Standing, model_id
from harness.results.run import Run, new_run_id
from harness.results.store import Store
from harness.run import imports
from harness.status import Status
from harness.workload.built_in_names import require_plausible

# At Python's usual 700, the collector takes a fifth of the time of importing torch.
ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 agrees, 1 diverges, 2 wrong usage, 125 cannot judge"
    parser.argument_default = argparse.SUPPRESS  # the defaults are the case's own
    add = parser.add_argument
    add("model", metavar="MODEL", help="a registered name, file.py:function or hf:NAME_OR_PATH")
    add("--engine", required=True, metavar="NAME", help="from `shardcheck list`, or file.py:Class")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an option of the engine")
    add("--engine-config", metavar="FILE", help="a DeepSpeed config")
    add("--full-size", action="store_true", help="an hf: model with its real size and weights")
    add(
        "--model-config",
        action="append",
        metavar="KEY=VALUE",
        help="override a key of a transformers model's config, such as attn_implementation",
    )
    add("--check", choices=CHECKS, help="default: numerics")
    add("--precision", choices=PRECISIONS, help="default: the highest that the engine has")
    add("--world-size", type=int, metavar="N", help="ranks (default: 2)")
    add("--accumulate", type=int, metavar="N", help="micro-batches in a step (default: 1)")
    add("--no-sync", action="store_true", help="reduce only after the last micro-batch")
    add("--clip", type=float, metavar="X", help="clip the gradient's norm to X")
    add("--recompute", action="store_true", help="turn on activation checkpointing")
    add("--init", choices=INITS, help="lazy: sharded as it is built, as on the meta device")
    add("--compile", choices=COMPILED, help="torch.compile around the model, or each block")
    add(
        "--dropout",
        action="store_true",
        help="draw and judge dropout's masks, without applying them",
    )
    add("--optimizer", choices=(*OPTIMIZERS, OWN), help="default: the model's own algorithm")
    add("--two-groups", action="store_true", help="give biases and norms a group of their own")
    add("--schedule", action="store_true", help="decay the learning rate at every step")
    add("--seed", type=int, metavar="N", help="of weights, data and overflows (default: 0)")
    add("--steps", type=int, metavar="N", help="of the numerics check (default: 3)")
    add("--judge", choices=JUDGES, help="default: calibrated")
    add("--checkpoint-form", choices=CHECKPOINT_FORMS, help="default: the engine's own")
    add(
        "--resume",
        choices=RESUMES,
        help="into a new engine (the default) or a used one, straight after a skipped step, "
        "or also through plain torch, or from the weights alone",
    )
    add("--resume-world-size", type=int, metavar="N", help="also load the checkpoint on N ranks")
    add("--backend", choices=BACKENDS, help=BACKEND_HELP)
    add("--mend", action="store_true", help="help the engine past known faults, as the matrix does")
    add("--timeout", type=float, metavar="SECONDS", help="after which the ranks count as hung")
    add("--results", type=Path, metavar="DIR", help="store the verdict in this folder")


def run(arguments: argparse.Namespace) -> int:
    """Under torchrun the first node speaks, and all end with the worst status."""
    try:
        nodes.join()
    except RanksError as error:
        raise UsageError(str(error)) from None
    status: int = Status.CANNOT_JUDGE
    try:
        with settings.overridden(backend=getattr(arguments, "backend", settings.backend)):
            status = _check(arguments)
    except BackendUnavailable as error:
        raise CannotJudge(str(error)) from None
    except UsageError:
        status = Status.WRONG_USAGE
        raise
    finally:
        status = nodes.leave(status)
    return status


def _check(arguments: argparse.Namespace) -> int:
    # torch then puts large tensors on huge pages, which are far quicker to come by.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    imports.start_with_torch()  # the ranks' servers do so while this process does
    outline = _outline(arguments)
    imports.go_on_with_the_engine(outline)
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    # Imported here, so that wrong usage does not wait for torch.
    from torch.multiprocessing import ProcessRaisedException

    from harness.run.api import describe_config, patience_for, run_for_a_user
    from harness.run.rank_errors import without_our_frames
    from harness.run.records import record_of_case, record_of_result
    from harness.workload.finding import is_of_transformers

    imports.go_on_with_the_engine(outline, is_of_transformers(arguments.model))
    speaks = nodes.index == 0
    store = _store(arguments) if "results" in arguments and speaks else None
    case = _case_or_stored_failure(arguments, store)
    if store:
        store.put(record_of_case(case, Standing.UNFINISHED))
    if case.engine_config and speaks:
        print(describe_config(case), flush=True)
    timeout = getattr(arguments, "timeout", None) or patience_for(case)
    try:
        with settings.overridden(timeout=timeout):
            result = run_for_a_user(case, alone=True)
    except UsageError as error:
        if store:
            store.put(record_of_case(case, Standing.SKIPPED, str(error)))
        raise
    except (ProcessRaisedException, RanksError, CannotJudge) as error:
        if store:
            standing = Standing.CANNOT_JUDGE if isinstance(error, CannotJudge) else Standing.CRASHES
            store.put(record_of_case(case, standing, str(error)))
        raise CannotJudge(without_our_frames(str(error))) from error
    if speaks:
        print(result)
    if store:
        store.put(record_of_result(result))
    return result.status


def _outline(arguments: argparse.Namespace) -> Case:
    """Refuses what can be seen to be wrong without the model, and without a config."""
    if not getattr(arguments, "timeout", 1) > 0:
        raise UsageError(f"--timeout must be a positive number, not {arguments.timeout}")
    options = declarations_of(arguments.engine).options_from(options_of(arguments))
    require_plausible(arguments.model)
    settled_later = ["engine_config", "model_config"]
    if "engine_config" in arguments:
        settled_later.append("no_sync")
    given = {name: v for name, v in _settings_of(arguments).items() if name not in settled_later}
    return Case(options=options, **given)


def _store(arguments: argparse.Namespace) -> Store:
    config = [full_path(arguments.engine_config)] if "engine_config" in arguments else []
    checked = (model_name(arguments.model, full_path), *config)
    tested = files_in(arguments.engine, arguments.model)
    return Store(arguments.results, Run(id=new_run_id(), checked=checked), tested)


def _case_or_stored_failure(arguments: argparse.Namespace, store: Store | None) -> Case:
    """A broken model or config has no case, and its earlier verdicts must not stand alone."""
    from harness.workload.user_files import BrokenFile

    try:
        return case_of(arguments)
    except (CannotJudge, BrokenFile) as error:
        if store:
            name = model_id(model_name(arguments.model))
            store.put(Record(id=name, outcome=Standing.CANNOT_JUDGE, message=str(error)))
        raise


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="shardcheck check")
    add_arguments(parser)
    return parser.parse_args(words)


def options_of(arguments: argparse.Namespace) -> dict[str, str]:
    options: dict[str, str] = {}
    for assignment in arguments.set:
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}")
        if options.setdefault(name, value) != value:
            raise UsageError(f"{name} is set twice, to {options[name]} and to {value}")
    return options


def _settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    fields = {field.name for field in dataclasses.fields(Case)}
    return {name: value for name, value in vars(arguments).items() if name in fields}


def case_of(arguments: argparse.Namespace) -> Case:
    from harness.run.api import make_case

    mend = getattr(arguments, "mend", False)
    return make_case(options=options_of(arguments), mend=mend, **_settings_of(arguments))
