"""Counts the public bugs of suites/script_bugs that are caught, and the mended ones that agree."""

from collections.abc import Sequence

from suites.public_bugs import public_bugs


def measure(names: Sequence[str]) -> None:
    ran = caught = cleared = 0
    for bug in public_bugs():
        if names and bug.name not in names:
            continue
        if reason := bug.why_unavailable():
            print(f"{bug.name}: skipped: {reason}", flush=True)
            continue
        ran += 1
        wrong = bug.judge_wrong()
        if bug.is_caught_by(wrong):
            caught += 1
            print(f"{bug.name}: {wrong.symptoms[0]}")
        else:
            print(f"{bug.name}: {wrong.message}")
        right = bug.judge_right()
        if right.is_sound:
            cleared += 1
            print("  mended: agrees", flush=True)
        else:
            print(f"  mended: {right.message}", flush=True)
    print(f"of {ran}: {caught} caught in the right quantity; {cleared} agree when mended")
