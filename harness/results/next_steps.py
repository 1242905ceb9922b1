"""The commands that repeat a changed result, and that find where it changed."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from harness.masking import how_to_supply
from harness.results.record import Record, Standing, changed_versions

COMMIT_DIGITS = 12


def next_steps(after: Record, sound: Sequence[Record], *flags: str) -> list[str]:
    """`sound` has the results of the same test that may serve as a good end, the best first."""
    if not after.command:
        return []
    return [*_commands(after, sound, flags), *how_to_supply(after.command)]


def _commands(after: Record, sound: Sequence[Record], flags: Sequence[str]) -> list[str]:
    repeat = f"repeat: {after.command}"
    words = shlex.split(after.command)
    if words[0] != "pytest":
        if after.outcome not in (Standing.DIVERGES, Standing.AGREES):
            return [repeat]  # only a verdict of `check` or `compare` can be bisected
        words = words[1 + (words[1:2] == ["check"]) :]
    elif after.outcome is Standing.CANNOT_JUDGE:
        return [repeat]
    for good in sound:
        if ranges := [*_over_commits(good, after), *_over_releases(good, after)]:
            commands = (["shardcheck", "bisect", *ends, *flags, "--", *words] for ends in ranges)
            bisections = [f"bisect: {shlex.join(command)}" for command in commands]
            return [repeat, *bisections, *_uncommitted(good, after)]
    if not sound:
        return [repeat, "no run of it is known to be good, so there is nothing to bisect from"]
    if not (sound[0].commit and after.commit):
        return [repeat, "no release has risen, and a result names no commit to bisect from"]
    same = f"the commit is the same, and none of these has risen: {', '.join(after.versions)}"
    return [repeat, *(_uncommitted(sound[0], after) or [same])]


def _over_commits(good: Record, bad: Record) -> list[list[str]]:
    if not good.commit or not bad.commit or good.commit == bad.commit:
        return []
    # A runner's folder is not on the machine that reads its results.
    is_elsewhere = os.path.isdir(bad.repository) and not Path.cwd().samefile(bad.repository)
    ends = ["--good", good.commit[:COMMIT_DIGITS], "--bad", bad.commit[:COMMIT_DIGITS]]
    return [["--repo", bad.repository if is_elsewhere else ".", *ends]]


def _over_releases(good: Record, bad: Record) -> list[list[str]]:
    return [
        ["--releases", library, "--good", _public(old), "--bad", _public(new)]
        for library, old, new in changed_versions(good, bad)
        if _is_older(old, new)
    ]


def _uncommitted(good: Record, bad: Record) -> list[str]:
    runs = [which for which, record in (("earlier", good), ("later", bad)) if record.uncommitted]
    return [f"the {which} run had uncommitted changes, which no bisection sees" for which in runs]


def _is_older(old: str, new: str) -> bool:
    try:
        return Version(_public(old)) < Version(_public(new))
    except InvalidVersion:
        return False


def _public(version: str) -> str:
    return version.partition("+")[0]
