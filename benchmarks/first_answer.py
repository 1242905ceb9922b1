"""Times one `shardcheck check` of a small model beside importing torch and the engine once.

python -m benchmarks.first_answer
"""

import argparse
import statistics
import subprocess
import sys
import time

# By engine, what a script that trains under it imports.
IMPORTS = {
    "deepspeed": "deepspeed",
    "colossalai-zero": "colossalai.booster.plugin",
    "lightning": "lightning.fabric",
    "fsdp2": "torch.distributed.fsdp",
}
WRONG_USAGE = (
    "simple_net --engine deepsped",
    "simple_net --engine deepspeed --set stagee=3",
    "simple_nett --engine deepspeed",
)


def seconds_of(words: list[str], status: int = 0) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=600)
    if done.returncode != status:
        raise SystemExit(f"{' '.join(words)} exits {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_answer", description=__doc__)
    parser.add_argument("--engine", action="append", choices=IMPORTS)
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="of each, in turn")
    arguments, check = parser.parse_args(), ["-m", "harness", "check"]
    print("| engine | its import | `check` | ratio |\n|---|---|---|---|")
    for engine in arguments.engine or IMPORTS:
        commands = (
            ["-c", f"import torch, {IMPORTS[engine]}"],
            [*check, "simple_net", "--engine", engine],
        )
        rounds = [[seconds_of(words) for words in commands] for _ in range(arguments.runs)]
        imported, checked = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| `{engine}` | {imported:.1f} s | {checked:.1f} s | {checked / imported:.2f} |",
            flush=True,
        )
    slowest = max(seconds_of([*check, *words.split()], status=2) for words in WRONG_USAGE)
    print(f"\nAn unknown engine, option or model is refused within {slowest:.2f} s.")


if __name__ == "__main__":
    main()
