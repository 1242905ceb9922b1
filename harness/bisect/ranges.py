"""Chooses the releases that a reproducer must still run on, for its range to be known."""

import itertools
from collections.abc import Mapping, Sequence

from packaging.version import Version

from harness.bisect.releases import nearest_middle
from harness.ledger.releases import Seen


def wanted(
    releases: Sequence[Version], seen: Mapping[Version, Seen], entered: Sequence[Version] = ()
) -> set[Version]:
    """Those that can be run now, in any order. None once every change of status is placed."""
    # Between two ends that agree a bug may have gone and come back, so each minor release is tried.
    last_patches = {release.release[:2]: release for release in releases}.values()
    # One that came and went within a minor release is found from where it was `entered` for.
    if first := {releases[0], *last_patches, *entered[-1:]} - seen.keys():
        return first
    run = [place for place, release in enumerate(releases) if release in seen]
    told = [place for place in run if seen[releases[place]] is not Seen.UNKNOWN]
    # Between two that tell, step over those that cannot. Outside them, find where telling ends.
    outer = [pair for pair in itertools.pairwise(run) if len({*pair} & {*told}) == 1]
    outer = [(low, high) for low, high in outer if high <= told[0] or low >= told[-1]]
    return {
        releases[nearest_middle(untried, low, high)]
        for low, high in [*itertools.pairwise(told), *outer]
        if seen[releases[low]] is not seen[releases[high]]
        and (untried := set(range(low + 1, high)) - set(run))
    }
