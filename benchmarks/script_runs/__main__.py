"""Measures `shardcheck compare`: real bugs caught, false alarms, and its cost.

python -m benchmarks.script_runs bugs [NAME...]
python -m benchmarks.script_runs correct [--runs N] [--first N] [SEED...]
python -m benchmarks.script_runs layouts [--runs N] [--first N] [SEED...]
python -m benchmarks.script_runs cost
"""

import argparse

from benchmarks.script_runs import correct_runs, cost, real_bugs
from benchmarks.script_runs.layout_draws import draw_layout

FAMILIES = {"correct": correct_runs.draw_data_parallel, "layouts": draw_layout}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.script_runs", description=__doc__)
    parser.add_argument("part", choices=("bugs", "correct", "layouts", "cost"))
    parser.add_argument("names", nargs="*", help="bugs, seeds, or scripts whose cost to measure")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first correct run")
    arguments = parser.parse_args()
    if arguments.part == "bugs":
        real_bugs.measure(arguments.names)
    elif arguments.part in FAMILIES:
        seeds = range(arguments.first, arguments.first + arguments.runs)
        correct_runs.measure(FAMILIES[arguments.part], list(map(int, arguments.names)) or seeds)
    else:
        cost.measure(arguments.names)


if __name__ == "__main__":
    main()
