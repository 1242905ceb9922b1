"""Reads a DeepSpeed config file as DeepSpeed does, and knows on which line each key stands."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.case import UsageError

LARGEST_FILE = 2**20
LARGEST_NUMBER = 1e100
DEEPEST = 32
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


class ConfigFile:
    """`values` holds each setting by its dotted key, as in `zero_optimization.stage`."""

    def __init__(self, path: str) -> None:
        self.path = path
        text = _text_of(path)
        tree = _parse(path, text)
        self.values: dict[str, Any] = {}
        self.lines: dict[str, int] = {}
        # Blanked, since a key that was commented out often stands beside the live one.
        self._text = re.sub(r"(?sm)/\*.*?\*/|^[ \t]*(#|//)[^\n]*", _blank_lines, text)
        self._position = 0
        for key, value in self._walk(tree, ""):
            self.values[key] = value

    def _walk(self, pairs: "_Pairs", prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in pairs:
            key, repeated = prefix + name, prefix + name in self.lines
            pattern = re.compile(rf"""(?<![\w.]){re.escape(name)}["']?\s*:""")
            if found := pattern.search(self._text, self._position):
                self._position = found.end()
            self.lines[key] = self._text.count("\n", 0, self._position) + 1
            if repeated:
                raise self.error(key, "is set twice, which DeepSpeed rejects")
            if key.count(".") > DEEPEST:
                raise UsageError(f"{self.path}: its sections are nested too deeply")
            if type(value) in (int, float) and abs(value) > LARGEST_NUMBER:
                raise self.error(key, "is too large a number")
            if isinstance(value, _Pairs):
                yield from self._walk(value, f"{key}.")
            else:
                yield key, _plain(value)

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.lines[key]}: {key} {problem}")

    def get(self, key: str, kind: type) -> Any:
        """None if the file leaves it open, by its silence or with "auto"."""
        parent = key.rpartition(".")[0]
        if self.values.get(parent, "auto") not in ("auto", None):
            raise self.error(parent, f"must be a section in braces, not {self.values[parent]!r}")
        if key in self.lines and key not in self.values:
            raise self.error(key, f"must be {_KINDS[kind]}, not a section")
        value = self.values.get(key)
        if value is None or value == "auto":
            return None
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        raise self.error(key, f'must be {_KINDS[kind]} or "auto", not {value!r}')


class _Pairs(list):
    """A section's keys and values, in order and with any repetitions."""


def _plain(value: Any) -> Any:
    if isinstance(value, _Pairs):
        return {name: _plain(each) for name, each in value}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _blank_lines(comment: re.Match[str]) -> str:
    return "\n" * comment[0].count("\n")


def _text_of(path: str) -> str:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"the config {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8; save the file as that") from None
    if len(text) > LARGEST_FILE:
        raise UsageError(f"{path} is over {LARGEST_FILE // 2**20} MiB, too large for a config")
    return text


def _parse(path: str, text: str) -> _Pairs:
    try:
        import hjson
    except ModuleNotFoundError:
        # `bugs` needs no DeepSpeed, and most configs are plain JSON.
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(tree := json.loads(text, object_pairs_hook=_Pairs), _Pairs):
                return tree
        raise UsageError("a DeepSpeed config needs its parser: pip install deepspeed") from None
    try:
        tree = hjson.loads(text, object_pairs_hook=_Pairs)
    except hjson.HjsonDecodeError as error:
        # To hjson a bare word starts a string, which takes the rest of its line, braces too.
        if word := re.search(r"(?m)^[^#/\n]*:\s*(True|False|None)\b", text):
            line = text.count("\n", 0, word.start(1)) + 1
            problem = f"{word[1]} is Python; write true, false or null"
            raise UsageError(f"{path}, line {line}: {problem}") from None
        is_at_the_end = error.pos >= len(text.rstrip())
        unclosed = "; is a brace or a quote not closed?" if is_at_the_end else ""
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}{unclosed}") from None
    except RecursionError:
        raise UsageError(f"{path}: its sections are nested too deeply") from None
    except (ValueError, OverflowError):
        huge = re.search(r"\d{300}|\d[eE]\+?0*[1-9]\d\d", text)
        line = text.count("\n", 0, huge.start() if huge else 0) + 1
        raise UsageError(f"{path}, line {line}: this number is too large") from None
    except IndexError:  # how it takes a comment that never ends
        raise UsageError(f"{path}, line {len(text.splitlines())}: it ends too soon") from None
    if not isinstance(tree, _Pairs) or not tree:
        raise UsageError(f"{path}, line 1: it holds no settings in braces")
    return tree


def set_nested(flat: Mapping[str, Any], into: dict[str, Any]) -> None:
    """Sets each dotted key in `into`."""
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = into
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
