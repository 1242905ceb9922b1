"""What a config's `optimizer` and `scheduler` mean for a case."""

from typing import NamedTuple

from harness.case import OWN, Options, OptionValue, spell
from harness.engines.deepspeed.declarations.options import BUILT_FROM_CONFIG, WARMUPS
from harness.engines.deepspeed.declarations.users_config import keys
from harness.engines.deepspeed.declarations.users_config.file import ConfigFile
from harness.judge.verdict import CannotJudge

_TYPES = {str(name).lower(): name for name in BUILT_FROM_CONFIG["optimizer_type"][1:]}

_STAIRS: dict[str, tuple[str, type]] = {
    "OneCycle": ("scheduler.params.cycle_first_stair_count", int),
    "LRRangeTest": ("scheduler.params.lr_range_test_staircase", bool),
}


class Named(NamedTuple):
    options: dict[str, tuple[str, OptionValue]]  # by option: the key that decides it, and its value
    change: str
    kind: str | None = None  # as --optimizer names it


def named_optimizer(
    file: ConfigFile, name: str, asked: str | None, options: Options, is_judged: bool = True
) -> Named:
    """`asked` is what --optimizer says. Alone, it puts torch's in the place of other algorithms.

    Where nothing `is_judged`, any algorithm will do, and a variant counts as its plain form.
    """
    if not is_judged and name.lower() not in _TYPES:
        return Named({}, f"optimizer {name}", OWN)
    built, chosen = _TYPES.get(name.lower()), options.get("optimizer_type")
    kind = "sgd" if built == "SGD" else "adamw"
    if built in ("Adam", "Muon") and file.get("optimizer.params.adam_w_mode", bool) is False:
        kind = "adam"
    variants = [
        f"{key} {spell(value)}"
        for key, value in keys.OPTIMIZER_VARIANTS.items()
        if is_judged and file.values.get(f"optimizer.params.{key}") == value
    ]
    name, is_plain = " with ".join([name, *variants]), built in keys.PLAIN and not variants
    takes_its_place = chosen == "client" or (asked and not is_plain and not chosen)
    if built and not variants and not takes_its_place:
        decided = {"optimizer_type": ("optimizer.type", built)}
        for option, (key, of_type, types) in keys.OPTIMIZER_OPTIONS.items():
            if built in types and (value := file.get(key, of_type)) is not None:
                decided[option] = key, _known(file, key, option, value)
        change = f"optimizer {name}: DeepSpeed builds it, with the judge's settings"
        return Named(decided, change, asked or kind if built == "Adagrad" else kind)
    if not is_plain and not asked:
        raise CannotJudge(
            f"{file.path} trains with {name}, which the judge has no truth for. Give --optimizer "
            "own to train with the one that the model's function returns, or --optimizer adamw, "
            "adam or sgd."
        )
    used = kind if is_plain else asked
    instead = "the model's own" if used == OWN else f"torch's {used}, with the judge's settings"
    return Named({}, f"optimizer {name}: {instead}", used)


def named_scheduler(file: ConfigFile, name: str, options: Options) -> Named:
    is_known = name in BUILT_FROM_CONFIG["scheduler_type"][1:]
    if not is_known or options.get("scheduler_type") == "client":
        return Named({}, f"scheduler {name}: not judged; torch's takes its place, and decays")
    decided: dict[str, tuple[str, OptionValue]] = {"scheduler_type": ("scheduler.type", name)}
    change = f"scheduler {name}: DeepSpeed builds it, with the judge's rates and lengths"
    key = "scheduler.params.warmup_type"
    if name in WARMUPS and file.get(key, str) == "linear":  # it takes any other word for log
        decided["warmup_type"] = key, "linear"
    if name in WARMUPS[:2] and "scheduler.params.warmup_max_lr" not in file.values:
        decided["warmup_max_lr"] = "scheduler.type", "inherited"
    if name in _STAIRS and file.get(*_STAIRS[name]):
        decided["staircase"] = _STAIRS[name][0], True
    if name == "OneCycle":
        change += ", and no cycle of the momentum"
    if name == "WarmupCosineLR" and not file.get("scheduler.params.warmup_min_ratio", float):
        # Its first rate is zero whatever that says, which is no fault in this file.
        decided["scheduler_head_start"] = "scheduler.type", 1
        change += ", from its second step"
    return Named(decided, change)


def _known(file: ConfigFile, key: str, option: str, value: OptionValue) -> OptionValue:
    if value not in (valid := BUILT_FROM_CONFIG[option]):
        raise file.error(key, f"must be {' or '.join(map(spell, valid))}, not {value!r}")
    return value
