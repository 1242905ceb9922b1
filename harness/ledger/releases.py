"""On which releases each bug's reproducer was seen to show it."""

import enum
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from harness.cache import cache_folder

FILE, FORMAT = Path(__file__).with_name("measured.json"), 1


class Seen(enum.Enum):
    BUG = "bug"
    NO_BUG = "no bug"
    UNKNOWN = "not measured"


@dataclass(frozen=True)
class Measured:
    """Only the ends of each stretch were run."""

    seen: Mapping[Version, Seen] = field(default_factory=dict)
    releases: Sequence[Version] = ()  # all of its library's, run or not

    def on(self, release: Version) -> Seen:
        release = Version(release.base_version)
        told = [version for version, seen in self.seen.items() if seen is not Seen.UNKNOWN]
        below = max((version for version in told if version <= release), default=None)
        above = min((version for version in told if version >= release), default=None)
        if below is None or above is None or self.seen[below] is not self.seen[above]:
            return Seen.UNKNOWN
        return self.seen[below]

    def is_fixed_before(self, release: Version) -> bool:
        """The last that was seen of it before this release was its fix."""
        told = [s for at, s in sorted(self.seen.items()) if at < release and s is not Seen.UNKNOWN]
        return Seen.BUG in told and told[-1] is Seen.NO_BUG

    def __str__(self) -> str:
        """It says "first" only where the release before was run too, and told."""
        bad = sorted(version for version, seen in self.seen.items() if seen is Seen.BUG)
        if not bad:
            return "not measured"
        good = sorted(version for version, seen in self.seen.items() if seen is Seen.NO_BUG)
        earlier = [version for version in good if version < bad[0]]
        if not earlier:
            parts = [f"bad from {bad[0]}, and not measured before"]
        elif self._before(bad[0]) == earlier[-1]:
            parts = [f"first bad {bad[0]}"]
        else:
            parts = [f"good in {earlier[-1]}, bad by {bad[0]}"]
        for low, high in itertools.pairwise(bad):
            if between := [version for version in good if low < version < high]:
                ends = dict.fromkeys(map(str, (between[0], between[-1])))
                parts.append(f"absent in {' to '.join(ends)}")
        fixed = next((version for version in good if version > bad[-1]), None)
        if fixed is None:
            parts.append(f"still bad in {bad[-1]}")
        elif self._before(fixed) == bad[-1]:
            parts.append(f"first fixed {fixed}")
        else:
            parts.append(f"bad in {bad[-1]}, fixed by {fixed}")
        return "; ".join(parts)

    def _before(self, release: Version) -> Version:
        return max(version for version in (*self.releases, *self.seen) if version < release)


@functools.cache
def stored() -> dict:
    """`releases` by library, and under `bugs` what was seen, by bug and release."""
    return json.loads(FILE.read_bytes())


def measured(bug: str) -> Measured:
    statuses = stored()["bugs"].get(bug, {})
    if not statuses:
        return Measured()
    by_library = stored()["releases"].values()
    listed = next((releases for releases in by_library if statuses.keys() <= set(releases)), ())
    seen = {_parsed(release): Seen(status) for release, status in statuses.items()}
    return Measured(seen, [_parsed(release) for release in listed])


@functools.cache
def _parsed(release: str) -> Version:
    """All the entries of a library list the same releases."""
    return Version(release)


def store(library: str, releases: Iterable[Version], bugs: Mapping[str, Measured]) -> None:
    """Replaces what is stored of these. Another run may be storing other libraries."""
    with FileLock(cache_folder() / "measured.lock"):
        document = json.loads(FILE.read_bytes())
        document["releases"][library] = [str(release) for release in sorted(releases)]
        for bug, own in bugs.items():
            document["bugs"][bug] = {str(at): own.seen[at].value for at in sorted(own.seen)}
        # A line to an entry, so that a diff shows which ones changed.
        parts = [f'"format": {FORMAT}']
        for key in ("releases", "bugs"):
            lines = (f'  "{k}": {json.dumps(v)}' for k, v in sorted(document[key].items()) if v)
            parts.append(f'"{key}": {{\n' + ",\n".join(lines) + "\n }")
        whole = FILE.with_suffix(".part")
        whole.write_text("{\n " + ",\n ".join(parts) + "\n}\n", encoding="utf-8")
        whole.replace(FILE)
    stored.cache_clear()


def releases_of(library: str) -> list[Version]:
    return sorted(map(Version, stored()["releases"].get(library, ())))
