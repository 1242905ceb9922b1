"""Makes a user's DeepSpeed config part of a case: what it decides, and what has to change."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.case import Case, EngineConfig, Options, OptionValue, UsageError, spell
from harness.engines.deepspeed.declarations.options import SHARES_OF_MODEL
from harness.engines.deepspeed.declarations.users_config import keys
from harness.engines.deepspeed.declarations.users_config.file import ConfigFile
from harness.engines.deepspeed.declarations.users_config.optimizer import (
    Named,
    named_optimizer,
    named_scheduler,
)
from harness.engines.versions import find_library
from harness.judge.verdict import CannotJudge

ZERO = keys.ZERO


def read_config(path: str, flags: Mapping[str, Any], options: Options, elements: int) -> dict:
    """The settings of the case, from the file, the user's flags and the user's options."""
    reading = _Reading(ConfigFile(path), flags, options, is_judged=True)
    reading.read()
    reading.fit_sizes(elements)
    return reading.settings()


def read_config_for_bugs(path: str, flags: Mapping[str, Any], options: Options) -> dict:
    """What the file decides, whether or not `check` could run it. What it leaves open is absent."""
    reading = _Reading(ConfigFile(path), flags, options, is_judged=False)
    reading.read()
    return {key: value for key, value in reading.settings().items() if key not in reading.guessed}


def _default_clipping() -> float:
    """Of the installed release, from its source: importing it takes seconds."""
    spec = find_library("deepspeed")
    if not (spec and spec.origin):
        raise CannotJudge("deepspeed is not installed: pip install deepspeed")
    source = (Path(spec.origin).parent / "runtime" / "constants.py").read_text("utf-8")
    default = re.search(r"(?m)^GRADIENT_CLIPPING_DEFAULT = ([\d.]+)", source)
    if default is None:
        raise UsageError("this DeepSpeed's default is not known: set gradient_clipping")
    return float(default[1])


class _Reading:
    def __init__(
        self, file: ConfigFile, flags: Mapping[str, Any], options: Options, *, is_judged: bool
    ) -> None:
        self.file, self.is_judged = file, is_judged
        self.flags, self.options = dict(flags), dict(options)
        self.world_size = flags.get("world_size", Case.world_size)
        self.decided: dict[str, OptionValue] = {}
        self.kept = {
            key: value for key, value in file.values.items() if value not in ("auto", None)
        }
        self.given = dict(self.kept)
        self.changes: list[str] = []
        self.guessed: set[str] = set()  # the settings that neither the file nor a flag decides

    def read(self) -> None:
        self.require_a_deepspeed_config()
        self.read_stage()
        self.read_precision()
        self.read_accumulation()
        self.read_clipping()
        self.read_devices()
        self.read_optimizer()
        if self.is_judged:
            self.leave_out_what_cannot_be_judged()
        self.read_options()

    def settings(self) -> dict[str, Any]:
        config = EngineConfig(
            path=self.file.path,
            options=self.decided,
            kept=self.kept,
            given=self.given,
            changes=tuple(self.changes),
            lines=self.file.lines,
        )
        return self.flags | {"options": self.options, "engine_config": config}

    def take_out(self, *names: str) -> list[str]:
        """Removes these keys and sections. Returns the keys that the file had of them."""
        sections = tuple(f"{name}." for name in names)
        found = [key for key in self.kept if key in names or key.startswith(sections)]
        for key in found:
            del self.kept[key]
        return found

    def settle(self, key: str, flag: str, value: Any, given: Any) -> Any:
        """The file's value, or else the flag's."""
        if value is not None and given is not None and value != given:
            said = self.file.values[key]
            raise self.file.error(key, f"is {spell(said)}, which {flag}{spell(given)} contradicts")
        return given if value is None else value

    def was_open(self, key: str, outcome: str) -> None:
        state = '"auto"' if self.file.values.get(key) == "auto" else "not set"
        self.changes.append(f"{key} is {state}: {outcome}")

    def require_a_deepspeed_config(self) -> None:
        """DeepSpeed ignores the keys that it does not know, and would train without ZeRO."""
        file = self.file
        stages = [key for key in file.values if re.search(r"(?i)(^|zero.*)stage$", key)]
        if stages and ZERO not in file.lines:
            raise file.error(stages[0], f"is not where DeepSpeed reads the stage: {ZERO}.stage")
        if file.lines.keys().isdisjoint(keys.USUAL):
            usual = ", ".join(keys.USUAL)
            raise UsageError(
                f"{file.path}, line 1: it is no DeepSpeed config, having none of {usual}"
            )

    def read_stage(self) -> None:
        key = f"{ZERO}.stage"
        if isinstance(self.file.values.get(ZERO), bool):  # the oldest form
            stage = int(self.kept.pop(ZERO))
            self.file.values[key], self.file.lines[key] = stage, self.file.lines[ZERO]
            del self.file.values[ZERO]
        elif (stage := self.file.get(key, int)) not in (None, 0, 1, 2, 3):
            raise self.file.error(key, f"must be 0, 1, 2 or 3, not {stage}")
        self.options["stage"] = (
            self.settle(key, "--set stage=", stage, self.options.get("stage")) or 0
        )
        if stage is None:
            self.was_open(key, f"stage {self.options['stage']}")

    def read_precision(self) -> None:
        file, asked = self.file, self.flags.get("precision")
        tables: list[dict[str, Any]] = [self.kept, file.values, file.lines]
        for table in tables if "bf16" not in file.lines else ():  # it may have its older name
            older = [key for key in table if key.startswith("bfloat16.")]
            table |= {key.replace("bfloat16", "bf16", 1): table[key] for key in older}
        bf16 = "bfloat16" if "bfloat16" in file.lines and "bf16" not in file.lines else "bf16"
        switches = {"fp16": "fp16.enabled", "bf16": f"{bf16}.enabled"}
        on = [precision for precision, key in switches.items() if file.get(key, bool)]
        if len(on) > 1:
            raise file.error(switches["bf16"], "is true, and so is fp16.enabled")
        if file.get("torch_autocast.enabled", bool):
            if on:
                raise file.error("torch_autocast.enabled", f"is true, and so is {switches[on[0]]}")
            key = "torch_autocast.dtype"
            precision = self.settle(key, "--precision ", self.dtype(key), asked)
            if precision is None and not self.is_judged:
                self.guessed.add("precision")
            elif precision in (None, "fp32"):
                raise file.error("torch_autocast.enabled", "needs a 16-bit dtype or --precision")
        elif on and self.options.get("torch_autocast"):
            raise file.error(switches[on[0]], "is true, which --set torch_autocast contradicts")
        elif on:
            precision = self.settle(switches[on[0]], "--precision ", on[0], asked)
        else:
            precision = asked or "fp32"
            if precision in switches and file.get(switches[precision], bool) is False:
                raise file.error(
                    switches[precision], f"is false, which --precision {asked} contradicts"
                )
            if asked in switches or "auto" in map(file.values.get, switches.values()):
                self.changes.append(f"the precision is left open: {precision}; --precision sets it")
                if asked is None:
                    self.guessed.add("precision")
        self.flags["precision"] = precision
        unused = [name for name in switches if name != precision or not self.casts_weights]
        self.take_out("bfloat16", "fp16.enabled", "bf16.enabled", "torch_autocast.dtype", *unused)
        if scaling := self.take_out(*keys.LOSS_SCALING):
            self.changes.append(f"{', '.join(scaling)}: a dynamic scale that moves within the run")

    @property
    def casts_weights(self) -> bool:
        autocast = self.kept.get("torch_autocast.enabled") or self.options.get("torch_autocast")
        return self.flags["precision"] != "fp32" and not autocast

    def dtype(self, key: str) -> str | None:
        name = self.file.get(key, str)
        if name is not None and name.lower().removeprefix("torch.") not in keys.DTYPE_NAMES:
            raise self.file.error(key, f"must be fp32, fp16 or bf16, not {name!r}")
        return name and keys.DTYPE_NAMES[name.lower().removeprefix("torch.")]

    def read_accumulation(self) -> None:
        key = "gradient_accumulation_steps"
        count, whole, each = sizes = [self.file.get(name, int) for name in (key, *keys.BATCH_SIZES)]
        for name, size in zip((key, *keys.BATCH_SIZES), sizes, strict=True):
            if size is not None and size < 1:
                raise self.file.error(name, f"must be 1 or more, not {size}")
        knows_ranks = self.is_judged or "world_size" in self.flags
        if count is None and whole and each and knows_ranks:
            key, (count, left) = "train_batch_size", divmod(whole, each * self.world_size)
            if left:
                raise self.file.error(
                    key, f"is no multiple of {self.world_size} ranks times {each}"
                )
            self.changes.append(f"accumulation {count} follows from the batch sizes and the ranks")
        accumulate = self.settle(key, "--accumulate ", count, self.flags.get("accumulate"))
        self.flags["accumulate"] = 1 if accumulate is None else accumulate
        if accumulate is None:
            self.guessed.add("accumulate")
        if count is None:
            self.was_open(key, f"{self.flags['accumulate']}; --accumulate sets it")
        self.take_out("gradient_accumulation_steps")
        if sizes := self.take_out(*keys.BATCH_SIZES):
            self.changes.append(f"{', '.join(sizes)}: the model's loader decides")

    def read_clipping(self) -> None:
        key = "gradient_clipping"
        if (limit := self.file.get(key, float)) is not None and not 0 <= limit < math.inf:
            raise self.file.error(key, f"must be 0 or more, not {limit}")
        asked = self.flags.get("clip")
        clip = self.settle(key, "--clip ", limit, asked)
        if clip is None and not self.is_judged:
            self.guessed.add("clip")  # the default depends on the release
            clip = 0
        elif clip is None:
            clip = _default_clipping()
            self.was_open(key, f"{clip or 'no clipping'}, DeepSpeed's default; --clip sets it")
        elif limit is None:
            self.was_open(key, f"{clip}; --clip sets it")
        self.flags["clip"] = float(clip) or None
        self.take_out(key)

    def read_optimizer(self) -> None:
        asked = self.flags.get("optimizer")
        if name := self.file.get("optimizer.type", str):
            named = named_optimizer(self.file, name, asked, self.options, self.is_judged)
            self.flags["optimizer"] = self.settle(
                "optimizer.type", "--optimizer ", named.kind, asked
            )
            self.follow(named)
            built = self.decided.get("optimizer_type")
            if built and built not in keys.PLAIN:  # so that the case's command names it
                self.options["optimizer_type"] = built
        if name := self.file.get("scheduler.type", str):
            self.flags["schedule"] = True
            self.follow(named_scheduler(self.file, name, self.options))
        self.take_out("optimizer", "scheduler")
        if self.take_out("zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer"):
            self.changes.append("any optimizer is allowed, with offload too")

    def follow(self, named: Named) -> None:
        for option, (key, value) in named.options.items():
            self.decide(option, key, value)
        self.changes.append(named.change)

    def read_devices(self) -> None:
        for option, oldest in keys.OFFLOADS.items():
            key = f"{ZERO}.{option}.device"
            device = self.file.get(key, str)
            if device not in (None, "none", "cpu", "nvme"):
                raise self.file.error(key, f"must be none, cpu or nvme, not {device!r}")
            offloads = None if device is None else device != "none"
            if offloads is None and self.file.get(f"{ZERO}.{oldest}", bool):
                key, offloads = f"{ZERO}.{oldest}", True
            self.decide(option, key, offloads)
            self.take_out(f"{ZERO}.{oldest}", f"{ZERO}.{option}.nvme_path", key)
            if device == "nvme":
                self.changes.append(f"{key} nvme: cpu")
            if not offloads:
                self.take_out(f"{ZERO}.{option}")
        key = f"{ZERO}.zero_hpz_partition_size"
        if (size := self.file.get(key, int)) and self.is_judged and self.world_size % size:
            self.kept[key] = math.gcd(size, self.world_size)
            self.changes.append(f"{key} {size}: {self.kept[key]}, for {self.world_size} ranks")
        elif size and not self.is_judged:
            self.kept[key] = min(size, 2)  # the ledger's 2 stands for any larger size
        self.decide("zero_hpz_partition_size", key, self.kept[key] if size else None)

    def decide(self, option: str, key: str, value: OptionValue | None) -> None:
        if value is not None:
            self.decided[option] = self.settle(
                key, f"--set {option}=", value, self.options.get(option)
            )

    def leave_out_what_cannot_be_judged(self) -> None:
        if self.kept.get("bf16.bf16_optimizer_states") and self.decided.get("offload_optimizer"):
            self.leave_out("bf16.bf16_optimizer_states", f"{keys.OWN_OPTIMIZER} with offload")
        if not self.kept.get("bf16.bf16_optimizer_states"):
            self.leave_out("bf16.bf16_master_weights_and_grads", keys.OWN_OPTIMIZER)
        for name, reason in keys.LEFT_OUT.items():
            self.leave_out(name, reason)

    def leave_out(self, name: str, reason: str) -> None:
        values = [self.file.values[key] for key in self.take_out(name) if key in self.file.values]
        switched_off = self.file.values.get(f"{name}.enabled") in (False, "auto")
        if any(value not in keys.OFF.get(name, (False,)) for value in values) and not switched_off:
            self.changes.append(f"{name}: left out, as it {reason}")

    def read_options(self) -> None:
        """Those that the recipe, the loop or a flag of the user's depends on."""
        for option, key in keys.SWITCHES.items():
            self.decide(option, key, self.file.get(key, bool) if key in self.kept else None)
        for option, (key, kind) in keys.VALUES.items():
            self.decide(option, key, self.file.get(key, kind))
        for option, key in keys.DTYPES.items():
            dtype = self.dtype(key)
            if option == "buffer_dtype" and dtype:
                dtype = "default" if dtype == "fp32" else "weights"
            self.decide(option, key, dtype)
        for (option, value), (key, setting) in keys.CHOICES.items():
            if (said := self.file.get(key, bool)) is setting:
                self.decide(option, key, value)
            elif said is not None and self.options.get(option) == value:
                raise self.file.error(
                    key, f"is {spell(said)}, which --set {option}={value} contradicts"
                )
        self.decided.setdefault("overlap_comm", self.options["stage"] == 3)  # as DeepSpeed does
        if self.kept.get("bf16.check_grad_overflow") is False:
            self.decided["check_grad_overflow"] = False

    def fit_sizes(self, elements: int) -> None:
        """A bucket that holds the whole model, or a threshold above it, would shard nothing."""
        # Even, as DeepSpeed wants its all-gather buckets.
        share = 2 * math.ceil(SHARES_OF_MODEL["small"] * elements / 2)
        fitted = []
        for option, (name, stages) in keys.SIZES.items():
            key = next(
                (k for k in (f"{ZERO}.{name}", f"{ZERO}.{option}") if k in self.file.lines), ""
            )
            size = self.file.get(key, int) if key else None
            if size is not None and size < 0:
                raise self.file.error(key, f"must be 0 or more, not {size}")
            self.take_out(key)
            if option in self.options:
                self.settle(key, f"--set {option}=", size, self.options[option])
            elif self.options["stage"] in stages:
                small = 0 if option == "param_persistence_threshold" else share
                fits = size is not None and size <= (elements if small else share // 8)
                self.kept[f"{ZERO}.{name}"] = size if fits else small
                fitted += [] if fits else [f"{name} {small:,}"]
        if fitted:
            self.changes.append(f"sizes for a model of {elements:,} elements: {', '.join(fitted)}")
