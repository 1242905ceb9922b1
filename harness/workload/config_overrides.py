"""`--model-config KEY=VALUE`, applied to a transformers config."""

import difflib
import inspect
import json
from dataclasses import dataclass
from typing import Any

from components_to_test.registry import Components
from harness.case import UsageError
from harness.workload.tiny_config import BY_LAYER

# A config takes these when it is made, and does not store them.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


@dataclass(frozen=True)
class Reconfigured:
    """A registered transformer with other settings. It is judged with the care of a user's model,
    since they may bring dropout, a ReLU or code that fails in float64."""

    function: Any
    settings: tuple[str, ...]

    @staticmethod
    def takes(function: Any) -> bool:
        return "configure" in inspect.signature(function).parameters

    def __call__(self) -> Components:
        return self.function(configure=lambda config: overridden(config, self.settings))


def overridden(config: Any, settings: tuple[str, ...]) -> Any:
    """A new config, made as one is from a file, so that its class checks and completes it."""
    if not settings:
        return config
    values = config.to_dict()
    chosen = {name: {"": value} for name in _IMPLEMENTATIONS if (value := _chosen(config, name))}
    for key, value in map(_parsed, settings):
        *path, name = key.split(".")
        holder, table = config, values
        for part in path:
            part = _own_name(holder, table, part, key)
            holder, table = getattr(holder, part, None), table.get(part)
            if not isinstance(table, dict):
                raise UsageError(f"--model-config {key}: {part} is {table!r}, and has no keys")
        name = _own_name(holder, table, name, key)
        if name in _IMPLEMENTATIONS:
            chosen.setdefault(name, {})[".".join(path)] = value
        else:
            _set(table, name, value, key)
    try:
        made = type(config).from_dict(values)
    except Exception as error:  # each class has checks of its own
        said = " ".join(str(error).split())
        raise UsageError(f"{type(config).__name__} rejects {' '.join(settings)}: {said}") from None
    for name, by_part in chosen.items():
        whole = by_part.get("")
        each = dict.fromkeys(["", *getattr(made, "sub_configs", ())], whole) | by_part
        setattr(made, f"_{name}", whole if {*each.values()} == {whole} else each)
    return made


def _chosen(config: Any, implementation: str) -> str | None:
    return vars(config).get(f"_{implementation}_internal")


def _parsed(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not key or not equals:
        raise UsageError(f"--model-config takes KEY=VALUE, not {setting!r}")
    if key.endswith(_IMPLEMENTATIONS):
        return key, text
    try:
        return key, json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return key, None if text == "None" else text


def _own_name(config: Any, table: dict[str, Any], name: str, key: str) -> str:
    """GPT-2's hidden_size is its n_embd. `config` is None or a dict where `table` is plain."""
    aliases = getattr(config, "attribute_map", {})
    unstored = [each for each in _IMPLEMENTATIONS if hasattr(config, f"_{each}")]
    if "id2label" in table:
        unstored.append("num_labels")
    known = [str(each) for each in (*table, *aliases, *unstored)]
    if name not in known:
        inner = [f"{part}.{name}" for part, own in table.items() if name in _keys(own)]
        close = inner or difflib.get_close_matches(name, known)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise UsageError(f"--model-config {key}: the config has no key {name!r}{hint}")
    return aliases.get(name, name)


def _keys(value: Any) -> list[str]:
    return list(value) if isinstance(value, dict) else []


def _set(table: dict[str, Any], name: str, value: Any, key: str) -> None:
    old = table.get(name)
    if isinstance(old, bool | int | float) and isinstance(value, str):  # "no" would count as true
        raise UsageError(
            f"--model-config {key} takes a value like {json.dumps(old)}, not {value!r}"
        )
    table[name] = float(value) if isinstance(old, float) and type(value) is int else value
    if name == "num_labels":
        table["id2label"] = table["label2id"] = None
    if name == "num_hidden_layers" and isinstance(value, int):
        for kinds in filter(table.get, BY_LAYER):
            table[kinds] = (table[kinds] * value)[:value]
