"""For each engine that has one, the function that a script trains with, and what that reads."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from harness.case import Case, UsageError
from harness.engines import wrap_units
from harness.engines.catalog import declarations_of
from harness.engines.deepspeed.drivers.config import build_config
from harness.engines.protocol import LossScaling
from harness.engines.torch.declarations.fsdp2 import hybrid_shape, mesh_shape
from harness.workload.finding import find_model
from harness.workload.probing import traits_of

LOSS_SCALING = LossScaling(initial=2.0**9, growth_interval=1000)


class Template(NamedTuple):
    module: str
    function: str
    settings: dict[str, Any]


def template_of(case: Case) -> Template:
    """Raises `UsageError`, with what no script can do."""
    if case.engine not in _TEMPLATES:
        raise UsageError(f"there are scripts for {', '.join(_TEMPLATES)} only")
    if case.check != "numerics":
        raise UsageError("there are scripts for the numerics check only")
    for name in ("two_groups", "schedule", "init", "compile", "dropout"):
        if getattr(case, name) != getattr(Case, name):
            raise UsageError(f"a script has no --{name.replace('_', '-')}")
    if case.optimizer not in ("sgd", "adam", "adamw"):
        raise UsageError("a script trains with SGD, Adam or AdamW")
    return _TEMPLATES[case.engine](case, dict(declarations_of(case.engine).options_of(case)))


def _require_defaults(case: Case, options: dict[str, Any], known: Collection[str]) -> None:
    for name, (default, *_) in declarations_of(case.engine).axes.items():
        if name not in known and options[name] != default:
            raise UsageError(f"a script for {case.engine} has no option {name}")


def _deepspeed(case: Case, options: dict[str, Any]) -> Template:
    engine = declarations_of(case.engine)
    lacking = {"pipeline", "leaf_module", "gradient_allreduce_op", "torch_autocast"}
    _require_defaults(case, options, engine.axes.keys() - lacking - {*engine.tried_singly})
    config = build_config(case, options, LOSS_SCALING, traits_of(*case.model_key).elements)
    loop = {name: options[name] for name in engine.loop_axes}
    return Template("with_deepspeed", "train", {"config": config, "options": loop})


def _units(case: Case, wrap: str) -> list[str]:
    if wrap not in ("blocks", "layers", "root") or case.precision == "fp16":
        raise UsageError("a script for FSDP wraps blocks, layers or the root, and scales no loss")
    model = find_model(*case.model_key).build(0)
    units = wrap_units.units(model, wrap)
    return [path for path, module in model.named_modules() if module in units]


def _fsdp(case: Case, options: dict[str, Any]) -> Template:
    passed = ("use_orig_params", "forward_prefetch", "limit_all_gathers")
    layout = ("sharding_strategy", "wrap", "cpu_offload", "replicate_only", "hybrid_zero2")
    _require_defaults(case, options, (*passed, *layout))
    strategy, mesh = options["sharding_strategy"], {"shard": case.world_size}
    if strategy == "hybrid_shard":
        mesh = hybrid_shape(case.world_size, options["replicate_only"])
        strategy = "_hybrid_shard_zero2" if options["hybrid_zero2"] else strategy
    elif options["replicate_only"]:
        strategy = "no_shard"
    settings = {
        "strategy": strategy.upper(),
        "mesh": mesh,
        "units": _units(case, options["wrap"]),
        "offload": options["cpu_offload"],
        "arguments": {name: options[name] for name in passed},
    }
    return Template("with_fsdp", "train_fsdp", settings)


def _fsdp2(case: Case, options: dict[str, Any]) -> Template:
    known = ("wrap", "reshard_after_forward", "replicate_only", "gradient_division")
    hybrid = ("parallelism", "defer_all_reduce") if options["parallelism"] == "hsdp" else ()
    _require_defaults(case, options, (*known, *hybrid, "reduce_scatter_unused_params"))
    calls: dict[str, Any] = {}
    if options["gradient_division"] != "avg":
        calls["set_force_sum_reduction_for_comms"] = True
    if options["gradient_division"] == "factor":
        calls["set_gradient_divide_factor"] = case.world_size
    if options["reduce_scatter_unused_params"]:
        calls["set_reduce_scatter_unused_params"] = True
    reshards, defers = options["reshard_after_forward"], options["defer_all_reduce"]
    settings = {
        "mesh": mesh_shape(options, case.world_size),
        "units": _units(case, options["wrap"]),
        "arguments": {} if reshards == "auto" else {"reshard_after_forward": reshards},
        "calls": calls,
        "no_sync": case.no_sync or defers,
        "holds_back": "set_requires_all_reduce" if defers else "set_requires_gradient_sync",
    }
    return Template("with_fsdp", "train_fsdp2", settings)


def _colossalai_zero(case: Case, options: dict[str, Any]) -> Template:
    passed = ("stage", "overlap_communication", "cpu_offload", "extra_dp_size")
    _require_defaults(case, options, (*passed, "reduce_bucket_size"))
    size, axes = options["reduce_bucket_size"], declarations_of(case.engine).axes
    arguments = {n: options[n] for n in passed if n == "stage" or options[n] != axes[n][0]}
    settings = {
        "arguments": arguments | {"initial_scale": LOSS_SCALING.initial},
        "bucket_elements": traits_of(*case.model_key).elements // 4 if size == "quarter" else size,
    }
    return Template("with_colossalai", "train", settings)


_TEMPLATES: dict[str, Callable[[Case, dict[str, Any]], Template]] = {
    "deepspeed": _deepspeed,
    "fsdp": _fsdp,
    "fsdp2": _fsdp2,
    "colossalai-zero": _colossalai_zero,
}
