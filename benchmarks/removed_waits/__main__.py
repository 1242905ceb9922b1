"""Takes each wait and each record_stream out of an engine in turn, and counts the races found.

A site is one such call in the engine's source. Each case first runs as it is, on emulated GPUs,
which shows the sites that it reaches. Then one site at a time does nothing, in each case that
reaches it, until there is a race that the case did not have before. reasons.toml says of every
other removal why it is harmless, or that it is missed. The exit status is 1 if one is left
unexplained, or if a case crashes as it is.
"""

import argparse
import collections
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.removed_waits.sites import Site, lines_of, sites_under
from benchmarks.removed_waits.studies import STUDIES, Study
from benchmarks.removed_waits.trials import Trials
from benchmarks.running import CASES_AT_A_TIME
from harness.case import Case
from harness.ranks import settings
from harness.run.runner import start_imports

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

REASONS = Path(__file__).with_name("reasons.toml")
OUTCOMES = ("caught", "crashed", "harmless", "missed", "unexplained")
TIMEOUT = 120.0


class Reason(NamedTuple):
    outcome: str
    kind: str
    why: str


class Removal(NamedTuple):
    site: Site
    outcome: str
    kind: str = ""
    why: str = ""
    at_first_try: bool = False  # whether it is caught without the added cases


class Findings(NamedTuple):
    study: Study
    removals: list[Removal]
    reached_at_first_try: int
    unreached: list[Site]
    racy_cases: dict[str, list[str]]  # the races that they have as they are
    broken_cases: dict[str, str]


def read_reasons() -> dict[Site, Reason]:
    reasons = {}
    for entry in tomllib.loads(REASONS.read_text("utf-8")).get("reason", ()):
        outcome = "missed" if entry["kind"] == "missed" else "harmless"
        site = Site(entry["file"], entry["function"], entry["call"])
        reasons[site] = Reason(outcome, entry["kind"], " ".join(entry["why"].split()))
    return reasons


def remove(site: Site, cases: list[Case], first_tries: int, trials: Trials) -> Removal:
    crash = ""
    for number, case in enumerate(cases):
        before = trials.of(case)
        if before.crash or site not in before.reached:
            continue
        after = trials.of(case, site)
        if new := [race for places, race in after.races.items() if places not in before.races]:
            return Removal(site, "caught", why=new[0], at_first_try=number < first_tries)
        crash = crash or after.crash
    if crash:
        return Removal(site, "crashed", why=crash.splitlines()[-1])
    reason = read_reasons().get(site)
    return Removal(site, *reason) if reason else Removal(site, "unexplained")


def investigate(study: Study, cases: list[Case], trials: Trials, words: list[str]) -> Findings:
    start_imports(cases)
    plain = {case.id: trials.of(case) for case in cases}
    others = [other for other in STUDIES.values() if other is not study]

    def reached_by(cases: list[Case]) -> set[Site]:
        sound = [plain[case.id] for case in cases if not plain[case.id].crash]
        sites = {site for trial in sound for site in trial.reached}
        return {
            site
            for site in sites
            if not any(other.owns(site.file) for other in others)
            and (not words or any(word in str(site) for word in words))
        }

    sites = sorted(reached_by(cases), key=lambda site: (site.file, lines_of(site).start))
    ran = {site for trial in plain.values() for site in (*trial.reached, *trial.passed_through)}
    first_tries = len(study.first_try)
    return Findings(
        study,
        removals=[remove(site, cases, first_tries, trials) for site in sites],
        reached_at_first_try=len(reached_by(cases[:first_tries])),
        unreached=[site for site in sites_under(study.files) if site not in ran],
        racy_cases={name: [*trial.races.values()] for name, trial in plain.items() if trial.races},
        broken_cases={name: trial.crash for name, trial in plain.items() if trial.crash},
    )


def print_table(all_findings: list[Findings]) -> None:
    titles = ("reached", *OUTCOMES, "unreached", "first try: reached", "first try: caught")
    rows = {}
    for findings in all_findings:
        counts = collections.Counter(removal.outcome for removal in findings.removals)
        rows[findings.study.engine] = [
            len(findings.removals),
            *(counts[outcome] for outcome in OUTCOMES),
            len(findings.unreached),
            findings.reached_at_first_try,
            sum(removal.at_first_try for removal in findings.removals),
        ]
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    print(f"{'engine':17}", *titles, sep="  ")
    for engine, row in rows.items():
        cells = (f"{count:{len(title)}}" for count, title in zip(row, titles, strict=True))
        print(f"{engine:17}", *cells, sep="  ")
    removals = [removal for findings in all_findings for removal in findings.removals]
    kinds = collections.Counter(each.kind for each in removals if each.outcome == "harmless")
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    print(f"\nharmless, by model-labelled reasons: {listed or 'none'}")


def print_details(findings: Findings, verbose: bool) -> None:
    print(f"\n{findings.study.engine}")
    for name, crash in findings.broken_cases.items():
        print(f"  crashes as it is: {name}\n    {crash}")
    for name, races in findings.racy_cases.items():
        print(f"  races as it is: {name}", *dict.fromkeys(races if verbose else ()), sep="\n    ")
    for site, outcome, kind, why, _ in findings.removals:
        if verbose or outcome != "caught":
            label = f"{outcome} ({kind})" if outcome == "harmless" else outcome
            print(f"  {label}: {site} (line {lines_of(site).start})")
            if why:
                print(f"    {why}")
    for site in findings.unreached if verbose else ():
        print(f"  unreached: {site} (line {lines_of(site).start})")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.removed_waits", description=__doc__)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=", ".join(STUDIES))
    parser.add_argument(
        "--site", action="append", default=[], metavar="TEXT", help="only sites that hold this text"
    )
    parser.add_argument(
        "--trials", type=Path, metavar="FILE", help="keep each run here, and repeat none that is"
    )
    parser.add_argument(
        "--verbose", action="store_true", help="list the caught and the unreached sites too"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.engines) - STUDIES.keys():
        parser.error(f"unknown engine {min(unknown)}; the valid ones are: {', '.join(STUDIES)}")
    settings.backend, settings.timeout = "emulated", TIMEOUT
    trials = Trials(arguments.trials)
    studies = [STUDIES[engine] for engine in dict.fromkeys(arguments.engines or STUDIES)]
    # Making a case may import transformers, which two threads must not do at once.
    cases = [study.cases() for study in studies]
    with ThreadPoolExecutor(CASES_AT_A_TIME) as pool:
        run = functools.partial(investigate, trials=trials, words=arguments.site)
        all_findings = list(pool.map(run, studies, cases))
    print_table(all_findings)
    for findings in all_findings:
        print_details(findings, arguments.verbose)
    outcomes = {removal.outcome for findings in all_findings for removal in findings.removals}
    return int("unexplained" in outcomes or any(each.broken_cases for each in all_findings))


if __name__ == "__main__":
    sys.exit(main())
