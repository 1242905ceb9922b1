"""Measures what the judge catches and what it raises in error, beside `loose_close`.

    python -m benchmarks.detection

It prints a Markdown table. Each miss, alarm and crash goes to standard error with its case.
"""

import argparse
import contextlib
import sys

from benchmarks import false_alarms, fault_runs, faults_behind_bugs, releases

PARTS = ("releases", "faults", "excused", "scale", "correct")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=PARTS, help="measure just this part")
    add("--correct-runs", type=int, default=2000, metavar="N")
    add("--single-share", type=float, default=0.5, help="of those, with what is tried singly")
    add("--excused-runs", type=int, default=200, metavar="N")
    add("--runs-of-a-fault", type=int, default=8, choices=range(1, 11), metavar="N")
    arguments = parser.parse_args()
    measures = {
        "releases": releases.measure(),
        "faults": fault_runs.measure(arguments.runs_of_a_fault),
        "excused": faults_behind_bugs.measure(arguments.excused_runs),
        "scale": fault_runs.measure_scale_errors(),
        "correct": false_alarms.measure(arguments.correct_runs, arguments.single_share),
    }
    print("| measure | calibrated | `loose_close` |\n|---|---|---|")
    for part in arguments.only or PARTS:
        with contextlib.redirect_stdout(sys.stderr):  # what the engines print
            rows = list(measures[part])
        print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
