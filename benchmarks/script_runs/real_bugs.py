"""The public bug reports of benchmarks/script_bugs, each in its wrong and its right variant."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.bisect.release_cache import installed
from harness.results.record import Record
from harness.results.store import read_results

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCRIPTS = Path(__file__).parents[1] / "script_bugs"


def cases() -> list[dict[str, Any]]:
    return tomllib.loads((SCRIPTS / "cases.toml").read_text(encoding="utf-8"))["case"]


def judged(case: dict[str, Any], variant: str) -> Record:
    pins = (pin.split("==") for pin in case.get(f"{variant}_packages", ()))
    path = [*(str(installed(*pin)) for pin in pins), os.environ.get("PYTHONPATH", "")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    flags = ["--baseline", case["baseline"], "--backend", case.get("backend", "gloo")]
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(SCRIPTS, Path(name, "scripts"))
        command = [sys.executable, "-m", "harness", "compare", "--results", name, *flags]
        subprocess.run(
            [*command, "--", case[variant]],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
        )
        return read_results(Path(name))[0]


def measure(names: Sequence[str]) -> None:
    chosen = [case for case in cases() if not names or case["name"] in names]
    caught = cleared = 0
    for case in chosen:
        wrong, right = judged(case, "wrong"), judged(case, "right")
        is_caught = wrong.findings[:1] == (case["quantity"],)
        caught, cleared = caught + is_caught, cleared + right.is_sound
        print(f"{case['name']}: {wrong.symptoms[0] if is_caught else wrong.message}")
        print(f"  mended: {'agrees' if right.is_sound else right.message}", flush=True)
    print(f"of {len(chosen)}: {caught} caught in the right quantity; {cleared} agree when mended")
