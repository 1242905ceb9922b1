"""The time and the memory of a comparison, beside those of its two commands alone."""

import shlex
import sys
import tempfile
from collections.abc import Sequence

from benchmarks.memory import cost_of

# The words of each script, and those that only its ranks get.
SCRIPTS = {
    "example": (["examples/train.py", "--fixed"], ["--batch=2", "--accumulate=4"]),
    "loop": (["-m", "benchmarks.script_runs.loop", "--model=language"], ["--layout=fsdp2"]),
    "trainer": (
        ["-m", "suites.scripts.hugging_face_trainer", "--out={folder}"],
        ["--accumulate=2"],
    ),
    "gpt2": (["-m", "benchmarks.script_runs.gpt2"], []),
}


def measure(names: Sequence[str]) -> None:
    for name in names or SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            baseline = [word.format(folder=folder) for word in SCRIPTS[name][0]]
            command = ["-m", "suites.scripts.torchrun", "2", *baseline, *SCRIPTS[name][1]]
            alone = [cost_of("the command", command), cost_of("the baseline", baseline)]
            flags = ["--baseline", shlex.join([sys.executable, *baseline])]
            both = cost_of(
                "compare", ["-m", "harness", "compare", *flags, "--", sys.executable, *command]
            )
        seconds, gib = sum(own.seconds for own in alone), max(own.gib for own in alone)
        print(
            f"{name}: {both.seconds / seconds:.2f} times the time of the two, "
            f"and {both.gib / gib:.2f} times the memory of the larger"
        )
