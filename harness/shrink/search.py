"""Drops and lowers what a check was given, for as long as its failure stays."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.case import Case, UsageError
from harness.engines.deepspeed.declarations.users_config.file import set_nested
from harness.judge.verdict import CannotJudge
from harness.ranks import settings as rank_settings
from harness.run.api import make_case, patience_for
from harness.shrink.failure import CaseOutcome, outcome_of

SMALL_MODELS = ("simple_net",)
# The plainest first. SGD leaves an error of scale in the weights, where a script can see it.
_LOWER: dict[str, Sequence[Any]] = {
    "world_size": (1, 2, 3, 4),
    "accumulate": (2,),
    "optimizer": ("sgd",),
    "steps": (1, 2),
}
_FLAG, _OPTION, _KEY, _MODEL_KEY = "flag", "option", "config key", "model's key"


@dataclass(frozen=True)
class Attempt:
    model: str
    engine: str
    # Everything that can be dropped, by its kind and its name.
    parts: Mapping[tuple[str, str], Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        case: Case,
        options: Mapping[str, str],
        flags: Mapping[str, Any],
        keys: Mapping[str, Any],
    ) -> "Attempt":
        model_keys = dict.fromkeys(case.model_config)
        kinds = {_OPTION: options, _FLAG: flags, _KEY: keys, _MODEL_KEY: model_keys}
        parts = {(kind, name): value for kind, own in kinds.items() for name, value in own.items()}
        return cls(case.model, case.engine, parts)

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: value for (own, name), value in self.parts.items() if own == kind}

    def without(self, *dropped: tuple[str, str]) -> "Attempt":
        return replace(self, parts={k: v for k, v in self.parts.items() if k not in dropped})

    @property
    def has_config(self) -> bool:
        return bool(self.of_kind(_KEY))

    def write_config(self, file: Path) -> None:
        tree: dict[str, Any] = {}
        set_nested(self.of_kind(_KEY), into=tree)
        file.write_text(json.dumps(tree, indent=2) + "\n", encoding="utf-8")

    def case(self, config: Path) -> Case:
        """`config` is where its config is written, if it has one."""
        flags = self.of_kind(_FLAG)
        flags["model_config"] = tuple(self.of_kind(_MODEL_KEY))
        if self.has_config:
            self.write_config(config)
            flags["engine_config"] = config
        return make_case(self.model, self.engine, self.of_kind(_OPTION), **flags)

    def spelled(self, part: tuple[str, str]) -> str:
        (kind, name), value = part, self.parts[part]
        flag = "--" + name.replace("_", "-")
        return {
            _FLAG: flag if value is True else f"{flag} {value}",
            _OPTION: f"--set {name}={value}",
            _KEY: f"{name}: {json.dumps(value)}",
            _MODEL_KEY: f"--model-config {name}",
        }[kind]


class Search:
    def __init__(self, start: Attempt, scratch: Path, say: Callable[[str], None]) -> None:
        self.best, self._config, self._say = start, scratch / "config.json", say
        self._outcomes: dict[str, CaseOutcome] = {}
        self.first = self.outcome = self._run(start)

    @property
    def runs(self) -> int:
        return len(self._outcomes)

    def shrink(self) -> None:
        before = None
        while before != self.best:  # what one change leaves idle can go in the next round
            before = self.best
            self._take_a_smaller_model()
            self._drop([part for part in self.best.parts if not self._is_lowered(part)])
            self._lower()

    def needs(self) -> Iterator[str]:
        if self.best.model not in SMALL_MODELS:
            yield f"the model {self.best.model}"
        yield from (
            self.best.spelled(part) for part in self.best.parts if not self._is_lowered(part)
        )
        if (ranks := self.best.case(self._config).world_size) > 1:
            yield f"{ranks} ranks"
        if self.outcome.step > 1:
            yield f"{self.outcome.step} steps"

    def _is_lowered(self, part: tuple[str, str]) -> bool:
        """It is there to make the case plainer, and the failure may not need it."""
        kind, name = part
        return (
            kind == _FLAG and name != "accumulate" and self.best.parts[part] in _LOWER.get(name, ())
        )

    def _take_a_smaller_model(self) -> None:
        own = [p for p in self.best.parts if p[0] == _MODEL_KEY or p == (_FLAG, "full_size")]
        for model in () if self.best.model in SMALL_MODELS else SMALL_MODELS:
            if self._keeps_failing(
                replace(self.best.without(*own), model=model), f"the model {model}"
            ):
                return

    def _drop(self, parts: Sequence[tuple[str, str]]) -> None:
        """All of these, or else what can go of each half."""
        if not parts:
            return
        words = (
            ", ".join(map(self.best.spelled, parts)) if len(parts) < 4 else f"{len(parts)} settings"
        )
        if not self._keeps_failing(self.best.without(*parts), f"no {words}") and len(parts) > 1:
            self._drop(parts[len(parts) // 2 :])
            self._drop(parts[: len(parts) // 2])

    def _lower(self) -> None:
        for name, values in _LOWER.items():
            now = getattr(self.best.case(self._config), name)
            in_config = (_KEY, "gradient_accumulation_steps")
            part = (
                in_config
                if name == "accumulate" and in_config in self.best.parts
                else (_FLAG, name)
            )
            for value in values:
                if value == now or (isinstance(value, int) and value > now):
                    break
                lower = replace(self.best, parts={**self.best.parts, part: value})
                if self._keeps_failing(lower, lower.spelled(part)):
                    break

    def _keeps_failing(self, attempt: Attempt, change: str) -> bool:
        try:
            outcome = self._run(attempt)
        except (UsageError, CannotJudge):
            return False
        if not outcome.shows(self.first):
            return False
        self._say(f"it still fails with {change}")
        self.best, self.outcome = attempt, outcome
        return True

    def _run(self, attempt: Attempt) -> CaseOutcome:
        """Many keys of a config never reach the engine, and cost no run."""
        case = attempt.case(self._config)
        config = case.engine_config
        identity = repr((case.id, config and (config.kept, config.options)))
        if identity not in self._outcomes:
            with rank_settings.overridden(timeout=patience_for(case)):
                self._outcomes[identity] = outcome_of(case)
        return self._outcomes[identity]
