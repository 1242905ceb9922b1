"""Runs `shardcheck compare` on the publicly reported bugs that script_bugs/cases.toml lists."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from harness.bisect.release_cache import NotInstalled, installed
from harness.results.record import Record
from harness.results.store import read_results

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCRIPTS = Path(__file__).with_name("script_bugs")


@dataclass(frozen=True, kw_only=True)
class PublicBug:
    """One entry of cases.toml, whose opening comment explains the keys."""

    name: str
    url: str
    what: str
    baseline: str
    wrong: str
    right: str
    quantity: str
    backend: str = "gloo"
    needs: Sequence[str] = ()
    wrong_packages: Sequence[str] = ()

    def why_unavailable(self) -> str | None:
        """Says what this environment lacks, after trying to install the `wrong_packages`."""
        for requirement in map(Requirement, self.needs):
            try:
                release = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                return f"{requirement.name} is not installed"
            if not requirement.specifier.contains(release, prereleases=True):
                return f"not in these releases: the script needs {requirement}"
        for pin in self.wrong_packages:
            try:
                _folder_of(pin)
            except NotInstalled as error:
                return f"the release with the bug cannot be installed: {pin}: {error}"
        return None

    def judge_wrong(self) -> Record:
        return self._judge(self.wrong, packages=self.wrong_packages)

    def judge_right(self) -> Record:
        return self._judge(self.right, packages=())

    def is_caught_by(self, record: Record) -> bool:
        """Whether the first finding is in the quantity that this bug makes wrong."""
        return record.findings[:1] == (self.quantity,)

    def _judge(self, command: str, packages: Sequence[str]) -> Record:
        path = [str(_folder_of(pin)) for pin in packages]
        if inherited := os.environ.get("PYTHONPATH"):
            path.append(inherited)
        # The commands run in another folder, from which a plain checkout would not be found.
        path.append(str(Path(__file__).parents[1]))
        variables = {
            "PYTHONPATH": os.pathsep.join(path),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with tempfile.TemporaryDirectory() as scratch:
            results = Path(scratch, "results")
            flags = ["--baseline", self.baseline, "--backend", self.backend]
            flags += ["--results", str(results)]
            done = subprocess.run(
                [sys.executable, "-m", "harness", "compare", *flags, "--", command],
                cwd=shutil.copytree(SCRIPTS, Path(scratch, "scripts")),
                env=os.environ | variables,
                capture_output=True,
                text=True,
            )
            if not results.exists():
                raise RuntimeError(f"compare stored no verdict on {self.name}:\n{done.stderr}")
            return read_results(results)[0]


def public_bugs() -> list[PublicBug]:
    entries = tomllib.loads((SCRIPTS / "cases.toml").read_text(encoding="utf-8"))["case"]
    return [PublicBug(**entry) for entry in entries]


def _folder_of(pin: str) -> Path:
    package, release = pin.split("==")
    return installed(package, release)
