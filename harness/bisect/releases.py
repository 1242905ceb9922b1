"""The releases of a package, between two of them."""

from collections.abc import Callable, Iterable

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from harness.bisect.history import Invocation, IsBad, Unusable
from harness.bisect.release_cache import NotInstalled, installed, releases_of
from harness.case import UsageError

NEIGHBOURS_SHOWN = 3


def nearest_middle(untried: Iterable[int], low: int, high: int) -> int:
    return min(untried, key=lambda place: (abs(place - (low + high) / 2), place))


class Releases:
    def __init__(self, package: str, good: str, bad: str) -> None:
        try:
            self._package = canonicalize_name(package, validate=True)
            first, last = (Version(Version(end).public) for end in (good, bad))
        except (InvalidName, InvalidVersion) as error:
            raise UsageError(
                f"--releases takes a package and two of its versions: {error}"
            ) from None
        if first >= last:
            raise UsageError(f"the good release, {good}, must be older than the bad one, {bad}")
        known = releases_of(self._package, first.is_prerelease or last.is_prerelease)
        for end in (first, last):
            if end not in known:
                older = [release for release in known if release < end][-NEIGHBOURS_SHOWN:]
                newer = [release for release in known if release > end][:NEIGHBOURS_SHOWN]
                near = ", ".join(map(str, older + newer))
                raise UsageError(f"{package} has no release {end}; the nearest are: {near}")
        self._releases = [str(release) for release in known if first <= release <= last]
        self.good, self.bad = self._releases[0], self._releases[-1]

    def describe(self, version: str) -> str:
        return f"{self._package} {version}"

    def set_up(self, version: str, words: list[str]) -> Invocation:
        try:
            return Invocation([installed(self._package, version)], words)
        except NotInstalled as error:
            raise Unusable(f"pip cannot install it: {error}") from None

    def mismatch(self, version: str, imported: dict[str, str]) -> str | None:
        found = imported.get(self._package, version)
        return None if found.partition("+")[0] == version else f"the ranks imported {found}"

    def search(self, is_bad: IsBad, say: Callable[[str], None]) -> list[str]:
        good, bad = 0, len(self._releases) - 1
        skipped: set[int] = set()
        while untried := set(range(good + 1, bad)) - skipped:
            say(f"{len(untried)} left to test, in about {len(untried).bit_length()} more")
            index = nearest_middle(untried, good, bad)
            verdict = is_bad(self._releases[index])
            if verdict is None:
                skipped.add(index)
            elif verdict:
                bad = index
            else:
                good = index
        return self._releases[good + 1 : bad + 1]
