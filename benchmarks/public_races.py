"""Whether emulated GPUs tell the public races of benchmarks/race_bugs from their fixes.

python -m benchmarks.public_races [NAME...]
"""

import argparse
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import emulated
from harness.bisect.release_cache import NotInstalled, installed
from harness.emulated import races
from harness.emulated.race import Race

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCRIPTS = Path(__file__).with_name("race_bugs")
TIMEOUT = 300
ROW = "{:<36}{:<34}{:<34}{}"


@dataclass(frozen=True)
class RaceOutcome:
    """Of one variant of a case."""

    label: str
    has_race: bool = False  # the one that was reported
    other_races: tuple[Race, ...] = ()
    failure: str = ""

    def __str__(self) -> str:
        result = "race" if self.has_race else "none"
        return f"{self.label}: {'failed' if self.failure else result}"


def cases() -> list[dict[str, Any]]:
    return tomllib.loads((SCRIPTS / "cases.toml").read_text(encoding="utf-8"))["case"]


def run_script(words: list[str], ranks: int, release: str | None) -> str:
    """Returns why it did not run to its end, or nothing."""
    variables = emulated.variables() | {"GLOO_SOCKET_IFNAME": "lo"}
    if release:
        try:
            variables["PYTHONPATH"] += f"{os.pathsep}{installed(*release.split('=='))}"
        except NotInstalled as error:
            return f"{release} does not install: {error}"
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}"]
    with subprocess.Popen(
        [*command, *words],
        cwd=SCRIPTS,
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            _, errors = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            process.terminate()  # If it were killed, torchrun would leave its ranks running.
            process.communicate()
            return f"it took over {TIMEOUT} s"
    return f"it exited with {process.returncode}\n{errors}" if process.returncode else ""


def outcome_of(case: dict[str, Any], variant_name: str) -> RaceOutcome:
    variant = case.get(variant_name, {})
    release, flags = variant.get("release"), variant.get("flags", "")
    with races.collected() as found:
        failure = run_script(shlex.split(f"{case['script']} {flags}"), case["ranks"], release)
    others = tuple(race for race in found if not race.is_between(case["between"]))
    label = release or ("patched" if flags else "installed")
    return RaceOutcome(
        label, has_race=len(others) < len(found), other_races=others, failure=failure
    )


def main() -> int:
    by_name = {case["name"]: case for case in cases()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(by_name))
    names = parser.parse_args().names or list(by_name)
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"no such case: {', '.join(unknown)}")
    emulated.build()

    print(ROW.format("case", "bad", "fixed", "told apart"))
    told_apart, remarks = 0, []
    for name in names:
        bad, fixed = outcome_of(by_name[name], "bad"), outcome_of(by_name[name], "fixed")
        is_told_apart = bad.has_race and not (fixed.has_race or bad.failure or fixed.failure)
        told_apart += is_told_apart
        print(ROW.format(name, str(bad), str(fixed), "yes" if is_told_apart else "no"), flush=True)
        for variant, outcome in (("bad", bad), ("fixed", fixed)):
            remarks += [f"{name}, {variant}, also: {race.cause}" for race in outcome.other_races]
            if outcome.failure:
                remarks.append(f"{name}, {variant}, failed: {outcome.failure}")
    print("", *remarks, f"told apart: {told_apart} of {len(names)}", sep="\n")
    return 0 if told_apart == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
