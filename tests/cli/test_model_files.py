"""Files of models as people keep them: in packages, as scripts, and broken."""

import sys

import pytest

from harness.results.store import read_results

MODEL = """
import torch

def model():
    batches = [(torch.randn(4, WIDTH), torch.randn(4, 2)) for _ in range(8)]
    return lambda: torch.nn.Linear(WIDTH, 2), batches, batches, torch.optim.SGD, torch.nn.MSELoss()
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("line", ["from .sizes import WIDTH", "from my_nets.sizes import WIDTH"])
def test_a_file_imports_from_its_package(shardcheck, tmp_path, line):
    (tmp_path / "my_nets").mkdir()
    for name, text in {"__init__": "", "sizes": "WIDTH = 3", "net": line + MODEL}.items():
        (tmp_path / "my_nets" / f"{name}.py").write_text(text)
    assert shardcheck("check my_nets/net.py:model --engine ddp")[0] == 0


@pytest.mark.parametrize(
    ("text", "expected", "place"),
    [
        ("import sys\nsys.exit(0)", 2, "net.py, line 2"),
        ("import sys\ndef model():\n    sys.exit('set DATA first')", 125, "net.py, line 3"),
        ("import torch\ndef model():\n    torch.nn.Linear(-1, 2)", 125, "net.py, line 3"),
    ],
)
def test_a_file_that_stops_gives_no_verdict(shardcheck, tmp_path, text, expected, place):
    (tmp_path / "net.py").write_text(text)
    status, output = shardcheck("check net.py:model --engine ddp")
    assert status == expected
    assert place in output


def test_a_model_that_breaks_is_stored_as_a_failure_until_it_runs(shardcheck, tmp_path):
    command = "check net.py:model --engine ddp --results stored"
    for first_line, outcome in [("WIDTH = 1 / 0", "cannot judge"), ("WIDTH = 3", "agrees")]:
        (tmp_path / "net.py").write_text(first_line + MODEL)
        shardcheck(command)
        assert [record.outcome.value for record in read_results(tmp_path / "stored")] == [outcome]


def test_a_config_that_breaks_is_stored_as_a_failure(shardcheck, tmp_path):
    pytest.importorskip("deepspeed")
    command = "check simple_net --engine deepspeed --engine-config ds.json --results stored"
    for stage, status, outcome in [(1, 0, "agrees"), (7, 2, "cannot judge")]:
        (tmp_path / "ds.json").write_text(f'{{"zero_optimization": {{"stage": {stage}}}}}')
        assert shardcheck(command)[0] == status
        assert outcome in [record.outcome.value for record in read_results(tmp_path / "stored")]
