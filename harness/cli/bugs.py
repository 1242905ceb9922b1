"""List the known bugs that a configuration meets, without training."""

import argparse
import difflib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from harness.bundling import Bundle
from harness.case import PRECISIONS, Case, UsageError
from harness.cli.check import options_of
from harness.engines.catalog import BUILT_IN, declarations_of
from harness.engines.declarations import Declarations
from harness.engines.versions import library_version
from harness.judge.verdict import CannotJudge
from harness.ledger import asking
from harness.ledger.bugs import Bug
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import Seen, measured, releases_of
from harness.status import Status

_SETTINGS = ("precision", "accumulate", "world_size", "clip", "optimizer", "schedule")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "exit status: 0 none gives silently wrong results, 1 one does, 2 wrong usage, "
        "125 the release was not measured"
    )
    one = parser.add_mutually_exclusive_group(required=True).add_argument
    one("--engine", metavar="NAME", help="from `shardcheck list`")
    one("--script", metavar="ID", help="print this bug's reproducer, as one file")
    add = parser.add_argument
    add("--engine-config", metavar="FILE", help="a DeepSpeed config")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an option of the engine")
    add("--release", metavar="V", help="of the engine (default: the installed one)")
    add("--precision", choices=PRECISIONS, help="default: any")
    add("--accumulate", type=int, metavar="N", help="default: any")
    add("--world-size", type=int, metavar="N", help="default: any")


def run(arguments: argparse.Namespace) -> int:
    bugs = {bug.id: bug for bug in read_ledgers(built_in_files())}
    if arguments.script:
        if arguments.script not in bugs:
            nearest = ", ".join(difflib.get_close_matches(arguments.script, bugs, cutoff=0))
            raise UsageError(f"unknown bug {arguments.script!r}; the nearest are: {nearest}")
        print(_one_file(bugs[arguments.script]), end="")
        return Status.OK
    engine = declarations_of(arguments.engine)
    release, known = _release(arguments.release, engine), _known(arguments, engine)
    own = [bug for bug in bugs.values() if arguments.engine in bug.engines]
    met = [exposure for bug in own if (exposure := asking.exposure_to(bug, known))]

    def seen(bug: Bug) -> Seen:
        if bug.its_library != engine.library:
            return bug.on(library_version(bug.its_library))
        is_new = release > max(measured(bug.id).releases, default=release)
        stays_fixed = is_new and measured(bug.id).is_fixed_before(release)
        return Seen.NO_BUG if stays_fixed else bug.on(str(release))

    hits = [exposure for exposure in met if seen(exposure.bug) is Seen.BUG]
    silent = [exposure for exposure in hits if not exposure.bug.crash]
    choices = _choices(engine, own, release)
    all_silent = [bug for bug in own if not bug.crash and seen(bug) is Seen.BUG]
    is_measured = _is_measured(bugs.values(), engine.library, release)
    nothing = "none known" if is_measured else "not measured"
    for title, group in (
        ("silently wrong results", silent),
        ("crashes and hangs", [exposure for exposure in hits if exposure.bug.crash]),
    ):
        print(f"{title} on {engine.library} {release}: {len(group) or nothing}")
        for exposure in sorted(group, key=lambda exposure: min(map(len, exposure.needs))):
            ways = asking.ways_round(exposure, known, choices, all_silent)
            print(*_described(exposure, ways), sep="\n")
    if unknown := [exposure.bug.id for exposure in met if seen(exposure.bug) is Seen.UNKNOWN]:
        print(_wrapped(f"not measured on this release, so they may hit too: {', '.join(unknown)}"))
    if hits:
        print(_wrapped(f"nearest release without any: {_nearest(met, hits, engine, release)}"))
    if silent:
        return Status.DIVERGES
    if not is_measured:
        raise CannotJudge(
            f"nothing was measured on {engine.library} {release}. "
            "`shardcheck check` judges a configuration on the release that is installed"
        )
    if any(seen(exposure.bug) is Seen.UNKNOWN and not exposure.bug.crash for exposure in met):
        raise CannotJudge("a silent bug that this configuration meets was not measured here")
    return Status.OK


def _is_measured(bugs: Iterable[Bug], library: str, release: Version) -> bool:
    """Whether any reproducer or any run of the matrix speaks for this release."""
    return any(
        measured(bug.id).on(release) is not Seen.UNKNOWN
        or (_is_exact(bug) and bug.is_entered_for(str(release)))
        for bug in bugs
        if bug.its_library == library
    )


def _choices(
    engine: type[Declarations], bugs: Sequence[Bug], release: Version
) -> dict[str, Sequence[Any]]:
    """An older release may lack an option, so there the advice only takes one away."""
    pinned = [b for b in bugs if b.its_library == engine.library and not b.other_releases]
    releases = (r for r in releases_of(engine.library) if r <= release)
    has_all = any(bug.versions.contains(r) for r in releases for bug in pinned if _is_exact(bug))
    own = {n: v if has_all or n in engine.mode_axes else v[:1] for n, v in engine.axes.items()}
    return own | {"precision": PRECISIONS, "accumulate": (1,), "clip": (False,)}


def _is_exact(bug: Bug) -> bool:
    return any(bound.operator == "==" for bound in bug.versions)


def _nearest(
    met: Sequence[asking.Exposure],
    hits: Sequence[asking.Exposure],
    engine: type[Declarations],
    release: Version,
) -> str:
    of_it = [each.bug for each in met if each.bug.its_library == engine.library]
    foreign = [each.bug for each in hits if each.bug not in of_it]
    best, left = asking.nearest_with_fewest(of_it, engine.library, release)
    if not left and not foreign:
        return str(best)
    said = "none is known"
    if fixed := sum(each.bug in of_it and each.bug not in left for each in hits):
        said += f"; {best} has the fewest, and is free of {fixed} of these {len(hits)}"
    if foreign:
        libraries = " and ".join(sorted({bug.its_library for bug in foreign}))
        said += f"; the fault is in {libraries} for {len(foreign)} of them"
    return said


def _release(typed: str | None, engine: type[Declarations]) -> Version:
    release = typed or library_version(engine.library)
    try:
        return Version(Version(release).public)
    except InvalidVersion:
        problem = f"{release!r} is no version" if typed else f"{engine.library} is {release}"
        raise UsageError(f"{problem}: name a release with --release") from None


def _known(arguments: argparse.Namespace, engine: type[Declarations]) -> dict[str, Any]:
    options = engine.options_from(options_of(arguments))
    given = {n: value for n in _SETTINGS if (value := getattr(arguments, n, None)) is not None}
    settings: dict[str, Any] = given | {"options": options}
    if given.get("world_size", 1) < 1:  # a config's batch size is divided by it
        raise UsageError(f"--world-size must be 1 or more, not {arguments.world_size}")
    if arguments.engine_config:
        settings = engine.read_config_for_bugs(arguments.engine_config, given, options)
    # A real run may have more ranks and micro-batches than a case can.
    settings |= asking.as_in_the_matrix(settings)
    case = Case(model="", engine=arguments.engine, unmended=True, **settings)
    known = {name: settings[name] for name in _SETTINGS if name in settings}
    if "clip" in known:
        known["clip"] = known["clip"] is not None
    # An entry of several engines may ask about another's options.
    theirs = dict.fromkeys(name for other in BUILT_IN for name in declarations_of(other).axes)
    facts = theirs | dict(engine.options_of(case)) | known
    left_open = set(engine.loop_axes) - options.keys()
    return {
        **{name: value for name, value in facts.items() if name not in left_open},
        "engine": arguments.engine,
        "judge": "calibrated",
    }


def _described(exposure: asking.Exposure, ways_round: Iterable[str]) -> Iterator[str]:
    bug = exposure.bug
    yield f"  {bug.id}"
    releases = measured(bug.id)
    lines = {
        "": f"{bug.title}.",
        "needs: ": asking.in_words(exposure.needs, bug.situations)
        or "nothing more; any model meets it",
        "but not with: ": asking.in_words(exposure.unless),
        "avoid it with: ": "; or ".join(ways_round),
        "releases: ": f"{bug.its_library} {releases if releases.seen else bug.versions}",
        "upstream: ": bug.link,
    }
    yield from (_wrapped(f"{label}{text}", "    ") for label, text in lines.items() if text)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        100,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def _one_file(bug: Bug) -> str:
    import suites

    if not bug.reproducer:
        raise UsageError(f"{bug.id} has no reproducer; its report is {bug.link}")
    folder = Path(suites.__file__).with_name("reproducers")

    def find(module: str) -> Path | None:
        return file if (file := folder / f"{module}.py").is_file() else None

    return Bundle((folder / bug.reproducer).read_text("utf-8"), find).text
