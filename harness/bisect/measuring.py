"""Runs the ledger's reproducers over releases, and keeps what they say in measured.json.

It can be stopped at any time, and goes on from there. It exits 1 if an installed release does not
show a bug that is entered for it.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.version import InvalidVersion, Version

from harness.bisect.ranges import wanted
from harness.bisect.release_cache import NotInstalled, releases_of, with_requirements
from harness.bisect.reproducing import needs_gpu, runner
from harness.case import UsageError
from harness.engines.versions import library_version
from harness.ledger.bugs import Bug
from harness.ledger.files import built_in_files, read_ledgers
from harness.ledger.releases import Measured, Seen, measured, store
from harness.ledger.releases import releases_of as stored_releases
from harness.status import Status
from harness.termination import sigterm_interrupts

REPRODUCERS = Path(__file__).parents[2] / "suites" / "reproducers"
# Other libraries are measured on the installed release alone.
OLDEST = {"deepspeed": "0.16", "colossalai": "0.4", "lightning": "2.4", "torch": "2.5"}
_TORCH = ["torch", "torch._dynamo"]  # which every optimizer imports
_IMPORTS = {
    "colossalai": ["colossalai.booster.plugin"],
    "megatron.core": ["megatron.core.models.gpt"],
    "torch": ["torch.distributed.fsdp", "torch.distributed.checkpoint"],
}


class Survey:
    """Of one library's entries. Those that share a reproducer share its runs."""

    def __init__(self, library: str, bugs: Sequence[Bug], releases: Sequence[Version]) -> None:
        self._library, self._releases = library, list(releases)
        self._own = _installed_release(library)
        self._bugs: dict[Path, list[Bug]] = defaultdict(list)
        for bug in bugs:
            self._bugs[REPRODUCERS / str(bug.reproducer)].append(bug)
        self._seen = {
            script: {at: seen for bug in own for at, seen in measured(bug.id).seen.items()}
            for script, own in self._bugs.items()
        }

    def forget(self, statuses: Sequence[Seen]) -> None:
        for script, own in self._seen.items():
            self._seen[script] = {at: seen for at, seen in own.items() if seen not in statuses}

    def run(self, only_installed: bool = False) -> None:
        if self._own:
            self._visit(self._own, [s for s, own in self._seen.items() if self._own not in own])
        while not only_installed and (wishes := self._wishes()):
            counts = Counter(release for own in wishes.values() for release in own)
            ends = self._releases[0], self._releases[-1]
            # The ends first: they say the most, if the run is stopped early.
            release = max(counts, key=lambda each: (each in ends, counts[each], each))
            self._visit(release, [script for script, own in wishes.items() if release in own])
        self._store(list(self._seen))

    def _wishes(self) -> dict[Path, set[Version]]:
        # The emulated GPUs are compiled against the installed torch.
        scripts = (s for s in self._seen if not (self._library == "torch" and needs_gpu(s)))
        return {
            script: own
            for script in scripts
            if self._releases
            and (own := wanted(self._releases, self._seen[script], self._entered(script)))
        }

    def _entered(self, script: Path) -> list[Version]:
        bugs = self._bugs[script]
        return [r for r in self._releases if any(bug.is_entered_for(str(r)) for bug in bugs)]

    def _visit(self, release: Version, scripts: Sequence[Path]) -> None:
        name = f"{self._library} {release}"
        try:
            folders = [] if release == self._own else with_requirements(self._library, str(release))
        except NotInstalled as error:
            print(f"{name} does not install: {error}", flush=True)
            self._releases.remove(release)
            return
        imports = [*_TORCH, *_IMPORTS.get(self._library, [self._library])]
        for on_gpus in sorted({needs_gpu(script) for script in scripts}):
            with runner(imports, folders, on_gpus) as run:
                for script in (each for each in scripts if needs_gpu(each) == on_gpus):
                    outcome = run(script)
                    self._seen[script][release] = outcome.seen
                    self._store([script])
                    print(
                        f"{name}, {script.name}: {outcome.seen.value}: {outcome.gist}", flush=True
                    )

    def _store(self, scripts: Sequence[Path]) -> None:
        bugs = {bug.id: Measured(self._seen[s]) for s in scripts for bug in self._bugs[s]}
        store(self._library, self._releases, bugs)


def _installed_release(library: str) -> Version | None:
    try:
        return Version(Version(library_version(library)).public)
    except InvalidVersion:
        return None


def _range_of(library: str) -> list[Version]:
    own = _installed_release(library)
    listed = releases_of(library) if library in OLDEST else []
    return sorted({r for r in listed if r >= Version(OLDEST[library])} | ({own} if own else set()))


def _chosen(names: Sequence[str]) -> list[Bug]:
    bugs = [bug for bug in read_ledgers(built_in_files()) if bug.reproducer]
    chosen: dict[str, Bug] = {}
    for name in names or ["*"]:
        if not (own := [b for b in bugs if b.its_library == name or fnmatchcase(b.id, name)]):
            libraries = ", ".join(sorted({bug.its_library for bug in bugs}))
            raise UsageError(f"{name!r} is no id of the ledger, nor one of {libraries}")
        chosen |= {bug.id: bug for bug in own}
    return list(chosen.values())


def _is_missed(bug: Bug) -> bool:
    own = _installed_release(bug.its_library)
    return bool(own and bug.is_entered_for(str(own)) and measured(bug.id).seen[own] is not Seen.BUG)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make bug-releases", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="libraries, or ids with wildcards (default: all)")
    add("--installed", action="store_true", help="run on the installed releases alone")
    add("--again", choices=["all", "untold"], help="first forget all results, or those of 125")
    arguments = parser.parse_args(words)
    try:
        bugs = _chosen(arguments.only)
        with sigterm_interrupts():
            for library in dict.fromkeys(bug.its_library for bug in bugs):
                own = [bug for bug in bugs if bug.its_library == library]
                releases = stored_releases(library) if arguments.installed else _range_of(library)
                survey = Survey(library, own, releases)
                survey.forget({"all": [*Seen], "untold": [Seen.UNKNOWN]}.get(arguments.again, []))
                survey.run(arguments.installed)
    except (UsageError, ChildProcessError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("stopped; the results so far are kept")
        return Status.INTERRUPTED
    for bug in bugs:
        print(f"{bug.id}: {bug.its_library} {measured(bug.id)}")
    if missed := [bug.id for bug in bugs if _is_missed(bug)]:
        print(f"entered for the installed release, but not seen on it: {', '.join(missed)}")
    return Status.DIVERGES if missed else Status.OK


if __name__ == "__main__":
    sys.exit(main())
