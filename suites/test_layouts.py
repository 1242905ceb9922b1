"""`compare` accepts each correct layout of script_layouts/, and finds the faults planted in it.

Each TOML file there lists cases. A case has a `command`, and may have a `baseline`, more `flags`,
and the packages that it `needs`. It must end with `status`, and its output must have all that it
`says`. In a command, `{2}` stands for torchrun on two ranks.

These tests belong to the nightly tier. In the others, conftest.py leaves this file out.
"""

import re
from pathlib import Path
from typing import Any

import pytest

from suites.comparing import cases_in, compare, why_unavailable

SCRIPTS = Path(__file__).with_name("script_layouts")
TORCHRUN = r"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node \1"
CASES = {
    f"{file.stem}-{re.sub(r'[^A-Za-z0-9]+', '_', case['name'])}": case
    for file in sorted(SCRIPTS.glob("*.toml"))
    for case in cases_in(file)
}


def _line(text: str) -> str:
    return re.sub(r"\{(\d+)\}", TORCHRUN, text)


@pytest.mark.dist
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_layout(case: dict[str, Any]) -> None:
    if reason := why_unavailable(case.get("needs", ())):
        pytest.skip(reason)
    flags = ["--backend", "gloo", *case.get("flags", ())]
    if "baseline" in case:
        flags += ["--baseline", _line(case["baseline"])]
    answer = compare(SCRIPTS, flags, _line(case["command"]))
    assert answer.status == case["status"], answer.output
    for words in case.get("says", ()):
        assert words in answer.output, answer.output
