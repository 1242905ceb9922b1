"""What DeepSpeed itself makes of a user's config: what it rejects, and what it passes over."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from harness.case import Case, EngineConfig, Options
from harness.engines.deepspeed.declarations.users_config import keys
from harness.engines.deepspeed.declarations.users_config.file import set_nested
from harness.engines.deepspeed.drivers.config import build_config
from harness.engines.protocol import LossScaling

_OF_THE_RANKS = (*keys.BATCH_SIZES, *keys.OF_THE_LAUNCH)


class _Watched(dict):
    """Remembers which keys were asked for."""

    def __init__(self, section: dict[str, Any]) -> None:
        super().__init__({k: _Watched(v) if isinstance(v, dict) else v for k, v in section.items()})
        self.asked: set[str] = set()

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (which would call this)

    def keys(self) -> Any:
        return self  # so that `in config.keys()` counts too


def _as_given(config: EngineConfig) -> dict[str, Any]:
    """But for what depends on the number of ranks, which are not the user's."""
    tree: dict[str, Any] = {"train_micro_batch_size_per_gpu": 1}
    kept = {k: v for k, v in config.given.items() if k.partition(".")[0] not in _OF_THE_RANKS}
    set_nested(kept, tree)
    return tree


def config_fault(case: Case, options: Options, elements: int) -> str | None:
    """Of the file as it was given, and as it is run. With the line, if DeepSpeed names a key."""
    from deepspeed.runtime.config import DeepSpeedConfig

    assert case.engine_config
    try:
        DeepSpeedConfig(_as_given(case.engine_config))
        DeepSpeedConfig(build_config(case, options, LossScaling(1.0, 1), elements))
    except Exception as error:
        problem = str(error)
        if hasattr(error, "errors"):  # pydantic's
            problem = "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
            )
        lines = {key.rpartition(".")[2]: line for key, line in case.engine_config.lines.items()}
        named = [lines[word] for word in re.findall(r"\w+", problem) if word in lines]
        where = f", line {named[0]}" if named else ""
        return f"{case.engine_config}{where}: DeepSpeed rejects it: {problem}"
    return None


@functools.cache
def knows(key: tuple[str, ...], value: Any) -> bool:
    """Whether this release reads the key, where it could reject it as unknown or pass over it."""
    section = _after_reading(key, value)
    if section is None:
        return False
    if _after_reading((*key[:-1], "a_key_of_no_release"), value) is None:
        return True  # its section rejects what it does not know
    for name in key[:-1]:
        if name not in section.asked:
            return False
        section = dict.__getitem__(section, name)
    # A section of which nothing was asked has been handed on whole.
    return key[-1] in section.asked or not section.asked


def _after_reading(key: tuple[str, ...], value: Any) -> _Watched | None:
    """A config with this key alone. None if DeepSpeed rejects it as unknown."""
    from deepspeed.runtime.config import DeepSpeedConfig

    tree: dict[str, Any] = {"train_micro_batch_size_per_gpu": 1}
    if key[0] in ("fp16", "bf16", "torch_autocast"):  # or the rest of the section goes unread
        tree[key[0]] = {"enabled": True}
    set_nested({".".join(key): value}, tree)
    watched = _Watched(tree)
    try:
        DeepSpeedConfig(watched)
    except Exception as error:  # any other is for what the key needs beside it
        if any(each["type"] == "extra_forbidden" for each in getattr(error, "errors", list)()):
            return None
    return watched


def ignored_keys(config: EngineConfig) -> Iterator[str]:
    from deepspeed.runtime.config import DeepSpeedConfig

    watched = _Watched(_as_given(config))
    DeepSpeedConfig(watched)
    # From the file's own keys, as those that are "auto" were not passed on.
    written = [key for key in config.lines if key.partition(".")[0] not in _OF_THE_RANKS]
    for key, nearest in _never_asked(watched, "", written):
        yield f"DeepSpeed ignores {key} (line {config.lines[key]}); the nearest key is {nearest}"


def _never_asked(section: _Watched, prefix: str, written: list[str]) -> Iterator[tuple[str, str]]:
    real = sorted(section.asked)
    for key in (name.removeprefix(prefix) for name in written if name.startswith(prefix)):
        value = dict.get(section, key)
        if "." in key:
            continue
        if key in section.asked and isinstance(value, _Watched):
            yield from _never_asked(value, f"{prefix}{key}.", written)
        elif key not in section.asked:
            # A section's keys may go unread because it is off, so there only a near miss counts.
            for nearest in difflib.get_close_matches(key, real, 1, cutoff=0.8 if prefix else 0):
                yield prefix + key, prefix + nearest
