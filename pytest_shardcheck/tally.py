"""What happened to the dist tests of a run, and the lines that say so."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata

import pytest

#: How many, by the words that follow "deselected" in the summary.
DESELECTED = pytest.StashKey[dict[str, int]]()
_OUTCOMES = ("passed", "failed", "skipped", "xfailed", "xpassed")
_EXAMPLES = 3
# Without -v, the summary must fit a screen.
_WIDTH, _REASONS = 80, 4


@dataclass
class Tally:
    outcomes: dict[str, str] = field(default_factory=dict)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    skipped_modules: dict[str, str] = field(default_factory=dict)
    #: By kind (library, stand_in, summary, retry, backend, preload), how often each text came up.
    facts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    deselected: dict[str, int] = field(default_factory=dict)
    ran_any: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.outcomes or self.skipped_modules or self.deselected)

    def has_skips(self, accepted: Sequence[str]) -> bool:
        """Other than those whose reason holds one of the `accepted` texts."""
        reasons = (*self.skip_reasons.values(), *self.skipped_modules.values())
        return not all(any(text in reason for text in accepted) for reason in reasons)

    def why_none_ran(self, keyword: str) -> str:
        if self.outcomes:
            return "all that were selected were skipped"
        reasons = [f"{count} deselected{reason}" for reason, count in self.deselected.items()]
        if self.skipped_modules:
            reasons.append("modules were skipped at collection")
        unmatched = f"none matches -k {keyword!r}" if keyword else "none was found or selected"
        return "; ".join(reasons if self.deselected else [unmatched, *reasons])

    def lines(self, verbose: bool = False) -> Iterator[str]:
        from harness.ranks.devices import stand_ins_title

        yield f"ranks: {self._devices()}"
        yield f"versions: {', '.join(self._versions())}"
        if self.facts["stand_in"]:
            title = stand_ins_title("nccl" if self.facts["backend"]["nccl"] else "gloo")
            names = sorted(self.facts["stand_in"])
            listed = "; ".join(names)
            is_short = verbose or len(listed) <= _WIDTH
            yield f"{title}: {listed if is_short else f'{len(names)}, which -v lists'}"
        yield f"dist tests: {self._counts()}"
        if labels := self.facts["summary"].most_common():
            yield "cases: " + ", ".join(f"{count} {label}" for label, count in labels)
        for retry, count in self.facts["retry"].items():
            yield f"retried {count} x: {retry}"
        yield from _grouped("skipped", self.skip_reasons, verbose)
        yield from _grouped("modules skipped at collection", self.skipped_modules, verbose)

    def _devices(self) -> str:
        from harness import ranks
        from harness.ranks.nodes import nodes

        try:
            devices = ranks.describe_devices()
        except ranks.RanksError as error:
            return str(error)
        if nodes.count > 1:
            devices += f", on each of {nodes.count} nodes"
        if shared := self.facts["shared_gpus"].total():
            devices += f"; but in {shared} of the tests ranks shared a GPU"
        on_gloo = self.facts["backend"]["gloo"]
        if on_gloo and ranks.resolve_backend() != "gloo":
            return f"{devices}; but {on_gloo} of the tests chose gloo"
        return devices

    def _versions(self) -> list[str]:
        preloaded = {module.partition(".")[0] for module in self.facts["preload"]}
        libraries = {*self.facts["library"], *filter(None, map(_installed, preloaded))}
        others = sorted(library for library in libraries if not library.startswith("torch "))
        return [_installed("torch") or "torch of unknown version", *others]

    def _counts(self) -> str:
        counts = Counter(self.outcomes.values())
        parts = [f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES if counts[outcome]]
        parts += [f"{count} deselected{reason}" for reason, count in self.deselected.items()]
        return ", ".join(parts) or "none ran"


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    longrepr = report.longrepr
    reason = longrepr[2] if isinstance(longrepr, tuple | list) else longrepr
    return str(reason).removeprefix("Skipped: ")


def _installed(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except (metadata.PackageNotFoundError, ValueError):
        return None


def _grouped(title: str, reasons: dict[str, str], verbose: bool) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for name, reason in sorted(reasons.items()):
        names_by_reason[reason].append(name)
    groups = sorted(names_by_reason.items(), key=lambda group: -len(group[1]))
    is_short = verbose or len(groups) <= _REASONS
    if groups:
        yield f"{title}:"
    for reason, names in groups if is_short else groups[:_REASONS]:
        yield f"  {len(names)} x {reason}"
        if is_short:
            rest = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
            yield f"      {', '.join(names[:_EXAMPLES])}{rest}"
    if not is_short:
        others = sum(len(names) for _, names in groups[_REASONS:])
        yield f"  {others} x other reasons, which -v lists"
