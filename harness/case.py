"""A case: everything that decides one run of one engine, as plain data."""

import dataclasses
import math
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OptionValue = bool | int | float | str
Options = Mapping[str, OptionValue]


class Check(NamedTuple):
    """What the rest of the harness knows of the function `check` in `harness/checks/NAME.py`."""

    cost: float  # its time beside the numerics check's, by which the matrix saves time
    kept_states: int = 1  # copies of the weights and the optimizer's state that it holds at once
    writes_files: bool = False  # into a folder that all ranks share
    bit_for_bit: bool = False  # it holds two runs to each other, so GPU kernels must repeat
    quantities: tuple[str, ...] = ()  # those of its own, which a ledger may then name
    situations: tuple[str, ...] = ()


CHECKS = {
    "numerics": Check(cost=1.0),
    "overflow": Check(cost=1.5, kept_states=2),
    "checkpoint": Check(cost=2.1, kept_states=4, writes_files=True, bit_for_bit=True),
}
PRECISIONS = ("fp32", "fp16", "bf16")  # most precise first
OPTIMIZERS = ("adamw", "adam", "sgd")  # with the judge's settings
OWN = "own"  # the optimizer that the model's function returns, with its own settings
JUDGES = ("calibrated", "loose")
CHECKPOINT_FORMS = ("own", "full", "sharded", "safetensors", "sharded_safetensors")
RESUMES = ("new", "used", "after_skip", "torch", "weights")
# Lazily, the engine makes each shard itself: it draws the weights, or they are loaded afterwards.
INITS = ("plain", "lazy", "lazy_loaded")
COMPILED = ("off", "model", "blocks")
LIMITS = {
    **dict.fromkeys(("world_size", "resume_world_size", "accumulate"), 4096),
    **dict.fromkeys(("steps", "seed"), 100_000),
}


class UsageError(ValueError):
    """What was asked for does not exist, or contradicts itself."""


def unknown(kind: str, name: object, valid: Collection[OptionValue]) -> UsageError:
    listed = ", ".join(map(spell, valid)) or "none"
    return UsageError(f"unknown {kind} {name!r}; the valid ones are: {listed}")


def require_known(kind: str, name: object, valid: Collection[OptionValue]) -> None:
    if name not in valid:
        raise unknown(kind, name, valid)


def spell(value: OptionValue) -> str:
    """A value as it is typed on the command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def repository_of(*places: Path) -> Path | None:
    """The top of the repository that holds the first of these files or folders to lie in one."""
    for place in map(Path.resolve, places):
        for folder in (place, *place.parents):
            if os.path.exists(folder / ".git"):
                return folder
    return None


def portable_path(path: str) -> str:
    """A file's one name, however it was typed: from the top of its repository, if it is in one."""
    file = Path(full_path(path))
    top = repository_of(file.parent)
    return str(file.relative_to(top) if top else file)


def full_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def typed_path(path: str) -> str:
    """As it was typed, but an absolute one by its last folder and name. It reads no disk."""
    return "/".join(path.split("/")[-2:]) if path.startswith("/") else path.removeprefix("./")


def in_a_file(name: str) -> tuple[str, str] | None:
    """The two parts of `file.py:NAME`."""
    file, _, own_name = name.rpartition(":")
    return (file, own_name) if file.endswith(".py") else None


def files_in(*names: str) -> list[Path]:
    return [Path(found[0]).expanduser() for found in map(in_a_file, names) if found]


def model_name(model: str, naming: Callable[[str], str] = portable_path) -> str:
    """With its file or folder, if it has one, named by `naming`."""
    if model.startswith("hf:"):
        place = model.removeprefix("hf:")
        return f"hf:{naming(place)}" if os.path.exists(os.path.expanduser(place)) else model
    found = in_a_file(model)
    return f"{naming(found[0])}:{found[1]}" if found else model


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """A user's config file, as the engine's adapter has read it."""

    path: str
    options: Options = field(default_factory=dict)  # the engine's options that it decides
    kept: Mapping[str, Any] = field(default_factory=dict)  # what reaches the engine, by dotted key
    changes: tuple[str, ...] = ()  # what does not, and why
    given: Mapping[str, Any] = field(default_factory=dict)  # all that the file sets
    lines: Mapping[str, int] = field(default_factory=dict)  # on which each key stands

    def __str__(self) -> str:
        return self.path


class ModelKey(NamedTuple):
    """All that decides which model is meant."""

    name: str
    full_size: bool = False
    config: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Case:
    model: str
    engine: str
    options: Options = field(default_factory=dict)
    check: str = "numerics"
    precision: str = "fp32"
    world_size: int = 2
    accumulate: int = 1
    no_sync: bool = False
    clip: float | None = None
    recompute: bool = False  # activation checkpointing
    optimizer: str = "adamw"
    two_groups: bool = False
    schedule: bool = False
    seed: int = 0
    judge: str = "calibrated"
    # The checkpoint check's route.
    checkpoint_form: str = "own"  # what the engine saves unless told otherwise
    resume: str = "new"
    resume_world_size: int | None = None
    # The first step makes the optimizer's state, and many engines rebuild their buckets or start
    # to prefetch in the second. The third is the first that runs as all later ones do.
    steps: int = 3
    full_size: bool = False  # of an hf: model
    model_config: tuple[str, ...] = ()  # KEY=VALUE, each for the config of a transformers model
    init: str = "plain"
    compile: str = "off"  # what torch.compile is put around
    dropout: bool = False
    engine_config: EngineConfig | None = None
    unmended: bool = False  # without the help that its adapter gives the engine in the matrix

    def __post_init__(self) -> None:
        require_known("check", self.check, CHECKS)
        require_known("precision", self.precision, PRECISIONS)
        require_known("optimizer", self.optimizer, (*OPTIMIZERS, OWN))
        require_known("judge", self.judge, JUDGES)
        require_known("checkpoint form", self.checkpoint_form, CHECKPOINT_FORMS)
        require_known("way to resume", self.resume, RESUMES)
        require_known("init", self.init, INITS)
        require_known("place to compile", self.compile, COMPILED)
        counts = [("world_size", 1), ("accumulate", 1), ("seed", 0), ("steps", 1)]
        if self.resume_world_size is not None:
            counts.append(("resume_world_size", 1))
        for name, least in counts:
            value, most = getattr(self, name), LIMITS[name]
            if not isinstance(value, int) or not least <= value <= most:
                said = "more" if isinstance(value, int) and value > most else repr(value)
                raise UsageError(
                    f"{name} must be a whole number from {least} up to {most:,}, not {said}"
                )
        if self.clip is not None and not 0 < self.clip < math.inf:
            raise UsageError(f"clip must be a positive number, not {self.clip!r}")
        if self.no_sync and self.accumulate == 1:
            raise UsageError("no_sync needs accumulation over two or more micro-batches")
        if self.judge == "loose" and self.check != "numerics":
            raise UsageError("the loose judge decides only the numerics check")
        if self.judge == "loose" and self.optimizer == OWN:
            raise UsageError("the loose judge needs --optimizer adamw, adam or sgd")
        if self.steps != Case.steps and self.check != "numerics":
            raise UsageError("only the numerics check takes a number of steps")
        if self.full_size and not self.model.startswith("hf:"):
            raise UsageError("only an hf: model has a full size to ask for")
        if self.dropout and self.compile != "off":
            raise UsageError("compiled dropout keeps its masks to itself: leave out one of the two")
        if self.has_route and self.check != "checkpoint":
            raise UsageError("a checkpoint form or a way to resume needs the checkpoint check")
        if self.resume_world_size == self.world_size:
            raise UsageError("resume_world_size must differ from world_size")

    @property
    def model_key(self) -> ModelKey:
        return ModelKey(self.model, self.full_size, self.model_config)

    @property
    def has_route(self) -> bool:
        return (self.checkpoint_form, self.resume, self.resume_world_size) != ("own", "new", None)

    @property
    def evaluates(self) -> bool:
        """Whether its check makes an evaluation pass."""
        plainly = self.check == "numerics" and self.judge == "calibrated" and self.steps > 1
        return plainly or self.resume == "used"

    @property
    def most_ranks(self) -> int:
        return max(self.world_size, self.resume_world_size or 0)

    @property
    def transferred(self) -> "Case | None":
        """The run that takes over this one's checkpoint in another way than by resuming."""
        if self.resume not in ("torch", "weights") and self.resume_world_size is None:
            return None
        world_size = self.resume_world_size or self.world_size
        return dataclasses.replace(self, world_size=world_size, resume_world_size=None)

    @property
    def id(self) -> str:
        """The test id. It joins with ':' because pytest's -k cannot match '='."""
        return self._id(model_name(self.model), portable_path)

    @property
    def typed_id(self) -> str:
        """Two machines that ran the same command share it, wherever their files lie."""
        return self._id(typed_path(self.model), typed_path)

    def _id(self, model: str, naming: Callable[[str], str]) -> str:
        options = [f"{name}:{spell(value)}" for name, value in self.options.items()]
        settings = dict(self._settings())
        if self.engine_config:
            settings["engine_config"] = naming(self.engine_config.path)
        rest = [name if value is True else f"{name}:{value}" for name, value in settings.items()]
        config = [setting.replace("=", ":", 1) for setting in self.model_config]
        head = [self.check, model_name(self.engine, naming), *options, model, *config]
        return "-".join([*head, self.precision, f"ranks:{self.world_size}", *rest])

    @property
    def command(self) -> str:
        """The shell command that repeats this case."""
        words = ["shardcheck", "check", self.model, "--engine", self.engine]
        for name, value in self.options.items():
            words += ["--set", f"{name}={spell(value)}"]
        for setting in self.model_config:
            words += ["--model-config", setting]
        words += ["--check", self.check, "--precision", self.precision]
        words += ["--world-size", str(self.world_size)]
        # A model has an optimizer of its own, so the command always names one.
        for name, value in ({"optimizer": self.optimizer} | dict(self._settings())).items():
            flag = "--" + name.replace("_", "-")
            if name != "unmended":  # which `check` is unless asked
                words += [flag] if value is True else [flag, str(value)]
        return shlex.join(words)

    def _settings(self) -> Iterator[tuple[str, OptionValue]]:
        """The fields that ids and commands mention only when they leave their default."""
        apart = ("model", "model_config", "engine", "options", "check", "precision", "world_size")
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            if setting.name not in apart and value != setting.default:
                yield setting.name, str(value) if isinstance(value, EngineConfig) else value
