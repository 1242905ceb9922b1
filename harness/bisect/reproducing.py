"""Runs reproducers on one release, each in fresh processes that are spared the imports."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import emulated
from harness.ledger.releases import Seen

TIMEOUT_SECONDS = 400
_MEANINGS = {(1, "bug"): Seen.BUG, (0, "no bug"): Seen.NO_BUG}


class ReproducerRun(NamedTuple):
    status: int
    output: str

    @property
    def seen(self) -> Seen:
        """A library that ends the process may give a status of 1 too, but no verdict."""
        verdict = re.search("verdict: (.*)", self.output)  # a killed rank may leave half a line
        return _MEANINGS.get((self.status, verdict[1] if verdict else ""), Seen.UNKNOWN)

    @property
    def gist(self) -> str:
        words = r"^\S*(Error|Exception)\b.*" if self.seen is Seen.UNKNOWN else ".*expected.*"
        lines = [match[0] for match in re.finditer(words, self.output, re.MULTILINE)]
        return lines[-1][:200] if lines else f"status {self.status}"


def needs_gpu(script: Path) -> bool:
    """By its own words, or those of a helper that it imports."""
    text = script.read_text("utf-8")
    helpers = (script.with_name(f"{name}.py") for name in re.findall(r"(?m)^from (\w+) ", text))
    return bool(re.search(r"Needs \w+ GPU", text)) or any(
        map(needs_gpu, filter(Path.exists, helpers))
    )


@contextlib.contextmanager
def runner(
    imports: Sequence[str], folders: Sequence[Path] = (), on_gpus: bool = False
) -> Iterator[Callable[[Path], ReproducerRun]]:
    """`folders` have the release. The GPUs are emulated, since real ones do not survive a fork."""
    devices = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    environment = os.environ | (emulated.variables() if on_gpus else devices)
    path = [*folders, environment.get("PYTHONPATH"), Path(__file__).parents[2]]
    environment["PYTHONPATH"] = os.pathsep.join(str(entry) for entry in path if entry)
    environment["OMP_NUM_THREADS"] = "1"
    with (
        tempfile.TemporaryDirectory() as scratch,
        Path(scratch, "imports").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-m", "harness.bisect.fork_server", *imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=scratch,
            env=environment,
            text=True,
        ) as server,
    ):

        def run(script: Path) -> ReproducerRun:
            output = Path(scratch, "output")
            request = json.dumps([str(script.absolute()), str(output), TIMEOUT_SECONDS])
            print(request, file=server.stdin, flush=True)
            if not (status := server.stdout and server.stdout.readline()):
                raise ChildProcessError(f"its imports died: {Path(log.name).read_text()[-500:]}")
            return ReproducerRun(int(status), output.read_text("utf-8", "replace"))

        try:
            yield run
        finally:
            server.terminate()
