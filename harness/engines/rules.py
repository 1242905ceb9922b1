"""Conditions on a case, as data. Engines refuse by them, and the ledger finds its bugs by them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# A case's settings, its engine's options and its model's traits, by name.
Facts = Mapping[str, Any]
# Holds where each of these facts has one of the values given for it.
Condition = Mapping[str, Sequence[Any]]
# As it is typed: one table or a list of them, in which a single value needs no brackets.
Written = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def conditions(written: Written) -> tuple[Condition, ...]:
    return tuple(
        {key: tuple(v) if isinstance(v, list | tuple) else (v,) for key, v in table.items()}
        for table in ([written] if isinstance(written, Mapping) else written)
    )


def any_holds(tables: Iterable[Condition], facts: Facts) -> bool:
    # Plain loops: building a tier calls this millions of times.
    for condition in tables:
        for key, values in condition.items():
            if key not in facts or facts[key] not in values:
                break
        else:
            return True
    return False


class Rule:
    """Refuses the cases in which a `when` holds, and no `unless`.

    With an `option`, it concerns only the cases that move that one off its default.
    """

    def __init__(
        self, reason: str, when: Written = ({},), unless: Written = (), option: str | None = None
    ) -> None:
        self.reason, self.option = reason, option
        self.when, self.unless = conditions(when), conditions(unless)

    def refuses(self, facts: Facts) -> bool:
        return any_holds(self.when, facts) and not any_holds(self.unless, facts)


def needs(options: str | Sequence[str], words: str, met: Written) -> list[Rule]:
    """These options can leave their defaults only where `met` holds, as `words` say."""
    names = [options] if isinstance(options, str) else options
    return [Rule(f"{name} needs {words}", unless=met, option=name) for name in names]
