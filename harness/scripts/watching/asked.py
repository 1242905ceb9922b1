"""Finds which engines a run was asked to use, so that a silent fallback is not taken for a pass.

The sources are, from the nearest to the farthest: objects that the script made, its flags and the
config files that they name, the flags and config of `accelerate launch`, and Accelerate's
variables. A nearer source overrules a farther one's version or stage, as it does in the libraries.

A wrong guess here stops a correct run. So a setting counts only under a name that is known to
choose an engine, and a section that merely configures one does not.
"""

import importlib
import json
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from harness.engines.layouts import is_instance
from harness.startup.helps import LARGEST_CONFIG
from harness.startup.imports import CONFIG_SUFFIXES

FSDP, FSDP2, DEEPSPEED, MEGATRON = "FSDP", "FSDP2", "DeepSpeed", "Megatron"
TENSOR_PARALLELISM = "tensor parallelism"

# Settings whose value names an engine.
_CHOOSERS = (
    "strategy", "distributed_strategy", "dist_strategy", "parallel_strategy", "distributed_type",
    "engine", "backend", "parallel", "parallelism", "sharding", "wrap", "layout",
)  # fmt: skip
# Settings that turn one on, by the word in their name.
_SWITCHES = {"fsdp": FSDP, "fsdp2": FSDP2, "deepspeed": DEEPSPEED, "megatron_lm": MEGATRON}
_SWITCH_NAMES = ("{}", "use_{}", "enable_{}", "{}.enabled", "{}.enable")
_OFF = ("", "false", "f", "0", "no", "n", "off", "none", "null", "disabled", "[]", "no_shard")
_TENSOR_RANKS = ("tp_size", "tensor_parallel_degree", "parallelism_config_tp_size")
_CONFIG_FLAGS = ("c", "cfg", "config", "config_file", "config_path", "job.config_file")
# Sections whose settings count as if they stood at the top.
_MAIN_SECTION = re.compile(r"^(trainer|fabric|training|parallelism|distributed)\.")
# The flags of `accelerate launch` that take no value, and so may stand straight before the script.
_BARE_LAUNCH_FLAGS = re.compile(
    r"use_\w+|dynamo_use_\w+|cpu|multi_gpu|tpu|debug|m|module|no_python|q|quiet|same_network"
    r"|enable_cpu_affinity"
)
_LIGHTNINGS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class Ask(NamedTuple):
    engine: str
    source: str  # in words for the user


class Setting(NamedTuple):
    value: Any
    source: str


Settings = dict[str, Setting]


def asked_engines() -> dict[str, str]:
    """Each engine, with words for what asked for it. Call it from inside an optimizer step."""
    asked = combined(
        [
            *_asked_of_lightning(),
            *_asked_of_accelerator(),
            *asked_by_arguments(sys.argv[1:]),
            *_asked_of_ancestors(),
            *asked_by_variables(os.environ),
        ]
    )
    # Where Megatron splits nothing, its layers are read as plain torch's.
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        asked.pop(MEGATRON, None)
    return asked


def combined(asks: Iterable[Ask]) -> dict[str, str]:
    """Keeps one version or stage of each engine: the first that is given."""
    by_family: dict[str, Ask] = {}
    for ask in asks:
        family = ask.engine
        if ask.engine.startswith(FSDP):
            family = FSDP
        elif ask.engine.startswith(DEEPSPEED):
            family = DEEPSPEED
        earlier = by_family.setdefault(family, ask)
        if earlier.engine == family and ask.engine != family:
            by_family[family] = ask
    return {ask.engine: ask.source for ask in by_family.values()}


def asked_by_arguments(arguments: Sequence[str]) -> list[Ask]:
    """What a script's flags ask for, and the config files that they name."""
    flags: Settings = {}
    configs: Settings = {}
    for name, setting in _options(arguments):
        if name in ("", *_CONFIG_FLAGS):
            configs |= _settings_in(Path(str(setting.value)))
        else:
            flags[name] = setting
    return _asks(configs | flags)


def asked_by_launcher(command: Sequence[str], folder: Path) -> list[Ask]:
    """What `accelerate launch` was told. With --cpu, it passes none of that on to its ranks."""
    arguments = _launch_arguments(command)
    if arguments is None:
        return []
    flags: Settings = {}
    for name, setting in _options(arguments, _BARE_LAUNCH_FLAGS):
        if not name:  # the script, whose own flags follow
            break
        flags[name] = setting
    config: Settings = {}
    if "config_file" in flags:
        config = _settings_in(folder / str(flags["config_file"].value))
    elif "cpu" not in flags:
        config = _settings_in(_default_accelerate_config())
    if flags.keys() & {"multi_gpu", "tpu", "use_fsdp", "use_deepspeed", "use_megatron_lm"}:
        config.pop("distributed_type", None)
    # Accelerate reads the settings in its sections as if they were flags.
    return _asks({name.rpartition(".")[2]: setting for name, setting in config.items()} | flags)


def asked_by_variables(variables: Mapping[str, str]) -> list[Ask]:
    """The launcher sets these, and so do `TrainingArguments` and a plugin of `Accelerator`."""
    version = variables.get("FSDP_VERSION")
    deepspeed_config = _read(Path(variables.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "")))
    stage = _stage_in(deepspeed_config) or variables.get("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    engines = {
        "ACCELERATE_USE_FSDP": FSDP2 if version == "2" else FSDP,
        "ACCELERATE_USE_DEEPSPEED": _deepspeed(stage),
        "ACCELERATE_USE_MEGATRON_LM": MEGATRON,
    }
    if _is_several(variables.get("TP_SIZE")):
        engines["ACCELERATE_USE_TP"] = TENSOR_PARALLELISM
    if _is_several(variables.get("PARALLELISM_CONFIG_TP_SIZE")):
        engines["ACCELERATE_USE_PARALLELISM_CONFIG"] = TENSOR_PARALLELISM
    return [
        Ask(engine, f"Accelerate's plugin or `TrainingArguments` (`{name}=true`)")
        for name, engine in engines.items()
        if variables.get(name, "").lower() == "true"
    ]


def _asked_of_ancestors() -> list[Ask]:
    for process in psutil.Process().parents():
        try:
            if asks := asked_by_launcher(process.cmdline(), Path(process.cwd())):
                return asks
        except psutil.Error:  # it is another user's, or has ended
            continue
    return []


def _asked_of_accelerator() -> Iterator[Ask]:
    """What the variables leave out: the stage of a plugin, and a `ParallelismConfig`."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    plugins = state.get("deepspeed_plugins") or {}
    for plugin in plugins.values() if isinstance(plugins, dict) else [plugins]:
        yield Ask(_deepspeed(_stage_in(plugin.deepspeed_config)), "Accelerate's `DeepSpeedPlugin`")
    if _is_several(getattr(state.get("parallelism_config"), "tp_size", None)):
        yield Ask(TENSOR_PARALLELISM, "Accelerate's `ParallelismConfig`")


def _asked_of_lightning() -> Iterator[Ask]:
    """The strategy in use is the one through which the optimizer is being stepped."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not re.match(r".*lightning.*\.strategies\.", frame.f_globals.get("__name__", "")):
            continue
        strategy: Any = frame.f_locals.get("self")
        source = f"Lightning's `{type(strategy).__name__}`"
        if _is_lightnings(strategy, "FSDPStrategy"):
            yield Ask(FSDP, source)
        elif _is_lightnings(strategy, "DeepSpeedStrategy"):
            yield Ask(_deepspeed(_stage_in(strategy.config)), source)
        elif _is_several(getattr(strategy, "_tensor_parallel_size", None)):
            yield Ask(TENSOR_PARALLELISM, source)


def _is_lightnings(strategy: object, name: str) -> bool:
    return any(is_instance(strategy, f"{package}.strategies", name) for package in _LIGHTNINGS)


def _asks(settings: Settings) -> list[Ask]:
    choices = [settings[name] for name in _CHOOSERS if name in settings]
    if any(str(choice.value).lower().startswith("ddp") for choice in choices):
        return []  # whatever else is set belongs to the engines that were not chosen
    asks = []
    for choice in choices:
        if engine := _engine_named(choice.value):
            asks.append(Ask(engine, choice.source))
    for word, engine in _SWITCHES.items():
        names = [pattern.format(word) for pattern in _SWITCH_NAMES]
        switches = {name: settings[name] for name in names if name in settings}
        if switches and all(_is_on(name, switch.value) for name, switch in switches.items()):
            asks.append(Ask(engine, next(iter(switches.values())).source))
    for name in _TENSOR_RANKS:
        if name in settings and _is_several(settings[name].value):
            asks.append(Ask(TENSOR_PARALLELISM, settings[name].source))
    values = {name: setting.value for name, setting in settings.items()}
    return [Ask(_with_version(ask.engine, values), ask.source) for ask in asks]


def _engine_named(value: object) -> str | None:
    name = str(value).lower().replace("-", "_")
    if match := re.fullmatch(r"deepspeed(?:_?(?:stage|zero)?_?(\d)(?:_offload\w*)?)?", name):
        return _deepspeed(match[1])
    aliases = {"fsdp1": FSDP, "fsdp_cpu_offload": FSDP, "megatron": MEGATRON}
    return (_SWITCHES | aliases).get(name)


def _with_version(engine: str, values: Mapping[str, Any]) -> str:
    if engine == FSDP and str(values.get("fsdp_version")) == "2":
        return FSDP2
    if engine != DEEPSPEED:
        return engine
    if "zero_stage" in values:
        return _deepspeed(values["zero_stage"])
    for name in ("deepspeed", "deepspeed_config", "deepspeed_config_file"):
        if name in values and (stage := _stage_in(_read(Path(str(values[name]))))):
            return _deepspeed(stage)
    return DEEPSPEED


def _deepspeed(stage: object) -> str:
    return f"{DEEPSPEED} ZeRO-{stage}" if str(stage).isdigit() else DEEPSPEED


def _stage_in(deepspeed_config: Any) -> str:
    zero = (deepspeed_config or {}).get("zero_optimization")
    return str(zero.get("stage", "")) if isinstance(zero, dict) else ""


def _is_on(name: str, value: object) -> bool:
    if name == "fsdp" and str(value) == "1":  # it may be the number of shards
        return False
    return str(value).strip().lower() not in _OFF


def _is_several(ranks: object) -> bool:
    return str(ranks).isdigit() and int(str(ranks)) > 1


def _options(
    arguments: Sequence[str], bare: re.Pattern[str] | None = None
) -> Iterator[tuple[str, Setting]]:
    """Reads `--name value`, `--name=value`, `--name`, `--no-name` and Hydra's `name=value`.

    A positional argument has no name. Flags that match `bare` take no value.
    """
    words = list(arguments)
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        name = _plain_name(name.lstrip("-+"))
        if equals:
            yield name, Setting(value, f"`{word}`")
        elif not word.startswith("-"):
            yield "", Setting(word, f"`{word}`")
        elif name.startswith("no_"):
            yield name.removeprefix("no_"), Setting(False, f"`{word}`")
        elif not words or _starts_an_option(words[0]) or (bare and bare.fullmatch(name)):
            yield name, Setting(True, f"`{word}`")
        else:
            value = words.pop(0)
            yield name, Setting(value, f"`{word} {value}`")


def _starts_an_option(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def _plain_name(name: str) -> str:
    return _MAIN_SECTION.sub("", name.replace("-", "_"))


def _launch_arguments(command: Sequence[str]) -> Sequence[str] | None:
    """Only the program counts: shardcheck's own arguments hold the same words."""
    words = list(command)
    if words and Path(words[0]).name.lower().startswith("python"):
        words.pop(0)
        while words and words[0].startswith("-"):
            words.pop(0)
    program = Path(words[0]).name if words else ""
    if program in ("accelerate-launch", "accelerate.commands.launch"):
        return words[1:]
    if program in ("accelerate", "accelerate.commands.accelerate_cli") and words[1:2] == ["launch"]:
        return words[2:]
    return None


def _default_accelerate_config() -> Path:
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    home = os.path.expanduser(os.environ.get("HF_HOME", cache))
    return Path(home, "accelerate", "default_config.yaml")


def _settings_in(path: Path) -> Settings:
    """By dotted names. No setting that counts lies deeper than a section within a section."""

    def flattened(section: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Setting]]:
        for key, value in section.items():
            if not isinstance(value, dict):
                shown = str(value).lower() if isinstance(value, bool) else value
                source = f"`{prefix}{key}: {shown}` in {path.name}"
                yield _plain_name(f"{prefix}{key}"), Setting(value, source)
            elif prefix.count(".") < 2:
                yield from flattened(value, f"{prefix}{key}.")

    return dict(flattened(_read(path), ""))


def _read(path: Path) -> dict[Any, Any]:
    """What is not a small config file that can be parsed asks for nothing."""
    try:
        if path.suffix not in CONFIG_SUFFIXES or not path.is_file():
            return {}
        if path.stat().st_size > LARGEST_CONFIG:
            return {}
        text = path.read_text()
        if path.suffix == ".json":
            config = json.loads(text)
        elif path.suffix == ".toml":
            toml = "tomllib" if sys.version_info >= (3, 11) else "tomli"
            config = importlib.import_module(toml).loads(text)
        else:
            config = importlib.import_module("yaml").safe_load(text)
    except Exception:  # each parser has errors of its own, and PyYAML may be missing
        return {}
    return config if isinstance(config, dict) else {}
