"""Runs `shardcheck compare` on the publicly reported bugs that script_bugs/cases.toml lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.bisect.release_cache import NotInstalled, installed
from harness.results.record import Record
from suites.comparing import cases_in, compare, why_unavailable

SCRIPTS = Path(__file__).with_name("script_bugs")


@dataclass(frozen=True, kw_only=True)
class PublicBug:
    """One entry of cases.toml, whose opening comment explains the keys."""

    name: str
    url: str
    what: str
    baseline: str
    wrong: str
    right: str
    quantity: str
    doubt: str = ""
    backend: str = "gloo"
    needs: Sequence[str] = ()
    wrong_packages: Sequence[str] = ()

    def why_unavailable(self) -> str | None:
        """Says what this environment lacks, after trying to install the `wrong_packages`."""
        if reason := why_unavailable(self.needs):
            return reason
        for pin in self.wrong_packages:
            try:
                _folder_of(pin)
            except NotInstalled as error:
                return f"the release with the bug cannot be installed: {pin}: {error}"
        return None

    def judge_wrong(self) -> Record:
        return self._judge(self.wrong, packages=self.wrong_packages)

    def judge_right(self) -> Record:
        return self._judge(self.right, packages=())

    def is_caught_by(self, record: Record) -> bool:
        """Whether the first finding is in the quantity that this bug makes wrong."""
        return record.findings[:1] == (self.quantity,)

    def _judge(self, command: str, packages: Sequence[str]) -> Record:
        flags = ["--baseline", self.baseline, "--backend", self.backend]
        answer = compare(SCRIPTS, flags, command, [_folder_of(pin) for pin in packages])
        if not answer.records:
            raise RuntimeError(f"compare stored no verdict on {self.name}:\n{answer.output}")
        return answer.records[0]


def public_bugs() -> list[PublicBug]:
    return [PublicBug(**entry) for entry in cases_in(SCRIPTS / "cases.toml")]


def _folder_of(pin: str) -> Path:
    package, release = pin.split("==")
    return installed(package, release)
