"""Which of a script's settings ask for ranks, sharding or accumulation, and how to turn them off.

Each function guesses from names and from the numbers that the command ran with. Its caller runs
the result, and sees what it did.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.scripts.deriving.settings import Setting, changed, flags_in, named, settings_of
from harness.scripts.deriving.starts import Start

_SIZE = r"(_?(size|degree|ranks|dim))?"
_MODEL_AXIS = (
    rf"(\w+_)?(tp|pp|cp|sp|ep|mp|etp|autotp|ulysses|tensor|pipeline|pipe){_SIZE}|(n_|num_)?stages"
    rf"|(?!data)(\w+_)?(tensor|pipeline|pipe|context|sequence|expert|model)_parallel(ism)?{_SIZE}"
)
_DATA_AXIS = rf"(dp|fsdp|data_parallel)(_shard|_replicate)?{_SIZE}|(shard|replicate)_(size|degree)"
_RANKS = r"(n_?|num_)?(ranks|devices|gpus?|procs?|processes)(_per_node)?|world(_size)?"
_MACHINES = r"(n_?|num_)?(nodes|machines)"
# These make sense only with several tensor-parallel ranks or stages.
_OF_MODEL_PARALLELISM = (
    r"sequence_parallel|tp_comm_overlap\w*|\w*virtual_(pipeline|stages)\w*|standalone_\w+_stage"
    r"|decoder_(first|last)_pipeline_num_layers|pipeline_model_parallel_layout"
    r"|account_for_\w+_in_pipeline_split|overlap_moe_expert_parallel_comm|moe_enable_deepep"
)
_OF_SHARDING = (
    r"(use_|enable_)?(torch_|megatron_)?fsdp\w*|use_distributed_optimizer|overlap_param_gather\w*"
    r"|data_parallel_sharding_strategy|num_distributed_optimizer_instances"
)
_DEEPSPEED = r"(use_|enable_)?deepspeed(_config)?"
_ZERO_STAGE = r"zero(_stage)?"
_SHARDING_ENGINE = r"(fsdp|hsdp|deepspeed|zero|gemini)[-\w]*"
_ACCUMULATION = r"\w*accum\w*|gas|acc|(\w+_)?(micro_?batches|grad_acc\w*)|chunks"
_BATCH = r"(?!\w*(eval|val|test|accum|batches))(\w*batch\w*|(\w+_)?(bs|bsz|mbs|gbs)|b)"
_LENGTH = r"\w*(step|epoch|iter|stop|until|exit|crash|kill|preempt|interrupt)\w*"
_TORCHTITAN_AXES = ("tensor", "pipeline", "context", "expert")


class Sizes(NamedTuple):
    """What the command ran with, in its first step."""

    ranks: int
    data_ranks: int
    passes: int  # of each rank
    micro_batch: int  # samples in a pass
    batch: int  # samples in the step, over all ranks


def on_data_ranks(start: Start, sizes: Sizes, data_ranks: int) -> Start:
    """Without model parallelism, and on so many ranks."""
    settings = settings_of(start)
    changes: dict[Setting, str | None] = {}
    for setting in named(settings, _MODEL_AXIS):
        if _may_be_a_group(setting, sizes):
            changes[setting] = "1"
    for setting in named(settings, _RANKS):
        if _may_be_a_group(setting, sizes):
            changes[setting] = str(data_ranks)
    for setting in named(settings, _MACHINES if data_ranks > 1 else f"{_MACHINES}|{_DATA_AXIS}"):
        if _may_be_a_group(setting, sizes):
            changes[setting] = "1"
    changes |= dict.fromkeys(named(settings, _OF_MODEL_PARALLELISM))
    start = changed(start, changes)
    if "torchtitan" in start.program[-1]:  # its configs may be Python functions
        degrees = [f"{axis}_parallel_degree" for axis in _TORCHTITAN_AXES]
        degrees.append("data_parallel_replicate_degree")
        flags = dict.fromkeys(degrees, 1) | {"data_parallel_shard_degree": data_ranks}
        start = changed(start, dict.fromkeys(named(flags_in(start.arguments), "|".join(flags))))
        added = [f"--parallelism.{name}={value}" for name, value in flags.items()]
        start = start.with_arguments([*start.arguments, *added])
    return start


def _may_be_a_group(setting: Setting, sizes: Sizes) -> bool:
    return setting.number is not None and setting.number > 1 and sizes.ranks % setting.number == 0


def without_sharding(start: Start) -> list[Start]:
    """The ways to turn it off by flags, the likeliest first. The last leaves them as they are."""
    flags = flags_in(start.arguments)
    switches = [f for f in named(flags, _OF_SHARDING) if f.value not in ("0", "1", "false")]
    if not _deepspeed_has_the_optimizer(start):
        switches += named(flags, _DEEPSPEED)
    choices = [f for f in flags if re.fullmatch(_SHARDING_ENGINE, f.value or "")]
    choices = [flag for flag in choices if flag not in switches and not _names_a_place(flag)]
    stages = [flag for flag in named(flags, _ZERO_STAGE) if flag.value != "0"]
    off = dict.fromkeys(switches)
    plain = off | dict.fromkeys(choices, "ddp") | {f: "0" if f.number else None for f in stages}
    by_default = off | dict.fromkeys([*choices, *stages])
    return [changed(start, plain), changed(start, by_default), start]


def _names_a_place(flag: Setting) -> bool:
    return re.search(r"out|dir|name|path|save|log|tag|config|project", flag.key) is not None


def _deepspeed_has_the_optimizer(start: Start) -> bool:
    """Then a run without DeepSpeed would be another training."""
    return any(re.search(r'"(optimizer|scheduler)"\s*:\s*\{', text) for text in start.configs)


def with_unnamed_groups_off(start: Start, sizes: Sizes) -> Iterator[Start]:
    """For a script such as `train.py 2 1`, after a try has failed."""
    flags = [flag for flag in flags_in(start.arguments) if _may_be_a_group(flag, sizes)]
    known = named(flags, f"{_BATCH}|{_ACCUMULATION}|{_LENGTH}|.*(seed|layer|head|depth).*")
    unknown = [flag for flag in flags if flag not in known]
    if len(unknown) > 1:
        yield from (changed(start, {flag: "1"}) for flag in unknown[:3])
    if unknown:
        yield changed(start, dict.fromkeys(unknown, "1"))


def in_one_pass(start: Start, sizes: Sizes, samples: int) -> Start:
    """With no accumulation, and so many samples, whether its flag is for each rank or for all."""
    settings = settings_of(start)
    changes: dict[Setting, str | None] = {}
    for setting in named(settings, _ACCUMULATION):
        # nanoGPT's is for all ranks together.
        if setting.number in (sizes.passes, sizes.passes * sizes.data_ranks):
            changes[setting] = "1"
    micro_batch = sizes.micro_batch
    known = (micro_batch, micro_batch * sizes.passes, micro_batch * sizes.data_ranks, sizes.batch)
    for setting in named(settings, _BATCH):
        if setting.number in known:
            changes[setting] = str(samples)
    variables = dict(start.variables)
    variables.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
    changes = {setting: value for setting, value in changes.items() if value != setting.value}
    return changed(dataclasses.replace(start, variables=variables), changes)


def with_a_larger_batch(start: Start, factor: int) -> Iterator[Start]:
    """Each multiplies one setting that may be the batch, in samples or in tokens."""
    for setting in named(settings_of(start), _BATCH):
        if setting.number:
            yield changed(start, {setting: str(setting.number * factor)})


def with_a_larger_unnamed_batch(start: Start, sizes: Sizes, factor: int) -> Iterator[Start]:
    for flag in flags_in(start.arguments):
        if len(flag.key) <= 2 and flag.number == sizes.micro_batch:
            yield changed(start, {flag: str(sizes.micro_batch * factor)})


def with_more_passes(start: Start, factor: int) -> Iterator[Start]:
    """For a whole batch that does not fit in one pass."""
    for setting in named(settings_of(start), _ACCUMULATION):
        if setting.number:
            yield changed(start, {setting: str(setting.number * factor)})


def running_through(launches: Sequence[Start]) -> list[Start]:
    """The ways to have the first launch go on where it stopped for the resume."""
    first, last = flags_in(launches[0].arguments), flags_in(launches[-1].arguments)
    values = {flag.name: flag.value for flag in last if flag.name}
    last_words = {flag.words for flag in last}
    only_first = [
        flag for flag in first if flag.name not in values and flag.words not in last_words
    ]
    lengths = {flag: values.get(flag.name) for flag in named(first, _LENGTH) if flag.value}
    lengths |= dict.fromkeys(named(only_first, _LENGTH))
    unchanged = [flag for flag in lengths if flag.words in last_words]
    further = {flag: value for flag, value in lengths.items() if flag not in unchanged}
    ways = [further, further | dict.fromkeys(only_first)]
    # Or both launches take three more steps, say.
    ways.append(further | dict.fromkeys(unchanged))
    starts = (changed(launches[0], changes) for changes in ways)
    return list({start.line: start for start in starts}.values())
