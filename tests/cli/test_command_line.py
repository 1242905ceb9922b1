import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest
from manual import DOCS, code_block, code_blocks

from harness import Divergence, check
from harness.ranks import settings

needs_colossalai = pytest.mark.skipif(
    importlib.util.find_spec("colossalai") is None, reason="colossalai is not installed"
)


def test_agreement_exits_0_and_says_where_it_ran(shardcheck):
    status, output = shardcheck("check simple_net --engine fsdp2 --world-size 3 --clip 0.5")
    assert status == 0
    assert "agrees with DDP" in output
    assert re.search(r"ran with: (gloo on CPU, no GPU|NCCL on GPUs); torch \d", output)


@needs_colossalai
def test_a_divergence_exits_1_though_the_ledger_knows_it_and_its_command_repeats_it(shardcheck):
    status, output = shardcheck(
        "check simple_net --engine colossalai-zero --set stage=2 --check overflow --precision fp16"
    )
    assert status == 1
    assert "1/2 of the truth" in output
    again = shardcheck(re.search("repeat: shardcheck (.*)", output)[1])
    assert again[0] == 1
    assert re.search("error: .*", output)[0] in again[1]


@needs_colossalai
def test_the_python_form_raises_divergence():
    assert "agrees" in str(check("simple_net", "colossalai-zero", options={"stage": 2}))
    with pytest.raises(Divergence, match="scale grows"):
        check("simple_net", "colossalai-zero", check="overflow", precision="fp16")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check nope --engine ddp", ["unknown model 'nope'", "simple_net", "gpt2"]),
        ("check simple_net --engine nope", ["unknown engine 'nope'", "fsdp2", "colossalai-zero"]),
        ("check simple_net --engine colossalai-zero --set stag=1", ["'stag'", "stage"]),
        ("check simple_net --engine colossalai-zero --set stage=3", ["'3'", "1, 2"]),
        ("check simple_net --engine colossalai-zero --set stage", ["KEY=VALUE"]),
        ("check simple_net --engine colossalai-zero --set stage=1 --set stage=2", ["twice"]),
        ("check simple_net --engine colossalai-gemini --precision fp32", ["refuses", "fp32"]),
        ("check simple_net --engine ddp --precision fp8", ["bf16"]),
        ("check simple_net --engine ddp --world-size 0", ["world_size"]),
        ("check simple_net --engine ddp --clip nan", ["clip"]),
        ("check simple_net --engine ddp --timeout 0", ["timeout"]),
        ("check simple_net --engine ddp --judge loose --check overflow", ["numerics"]),
        ("check absent.py:model --engine ddp", ["no Python file", "absent.py"]),
        ("check simple_net --engine ddp --full-size", ["only an hf: model"]),
        ("check simple_net --engine ddp --steps 5 --check overflow", ["numerics"]),
        ("check simple_net --engine ddp --engine-config x.json", ["no config file"]),
        ("check hf:./absent --engine ddp", ["absent"]),
        ("diff absent absent", ["no folder absent"]),
        ("", ["COMMAND"]),
    ],
)
def test_wrong_usage_exits_2_and_names_what_is_valid(shardcheck, line, words):
    status, output = shardcheck(line)
    assert status == 2
    assert [word for word in words if word not in output] == []


@pytest.mark.usefixtures("warm_start")
def test_a_crash_exits_125_with_the_ranks_traceback(tmp_path):
    source = code_block("matrix.md", "python").replace("my_mlp", "crashes_on_ranks")
    on_ranks = "assert not torch.distributed.is_initialized(), 'boom'\n        return torch.nn"
    (tmp_path / "crashing.py").write_text(source.replace("return torch.nn", on_ranks))
    script = [sys.executable, "-m", "harness", "check", "crashing.py:crashes_on_ranks"]
    done = subprocess.run(
        [*script, "--engine", "ddp"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 125
    assert "AssertionError: boom" in done.stderr


def test_list_names_models_engines_and_options(shardcheck):
    status, output = shardcheck("list")
    assert status == 0
    assert re.search(r"hanging_param_model +\w", output)
    assert re.search(r"colossalai-zero .*\n +stage=1\|2", output)


def test_doctor_proves_a_backend_and_fails_where_ranks_cannot_meet(shardcheck, monkeypatch):
    monkeypatch.setattr("harness.engines.catalog.engine_names", lambda: ["ddp"])
    status, output = shardcheck("doctor")
    assert status == 0
    assert "gloo: an all-reduce on 2 ranks works" in output
    assert re.search(r"ddp: torch \d.*compiler: .*nccl: ", output, re.DOTALL)

    monkeypatch.setattr(settings, "fresh", True)  # warm ranks have met already
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "absent")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, output = shardcheck("doctor")
    assert status == 1
    assert re.search("the all-reduce FAILED. Try it without .*GLOO_DEVICE_TRANSPORT", output)


def run_matrix_with_plugin(folder, entry_points, selection):
    # What installing a package from this folder would write.
    metadata = folder / "mine-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "suites/test_matrix.py", "-k", selection],
        cwd=DOCS.parent,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.usefixtures("warm_start")
def test_the_docs_engine_plugs_in_through_an_entry_point(tmp_path):
    (tmp_path / "compressed_ddp.py").write_text(code_block("adding-an-engine.md", "python"))
    entry_points = code_block("adding-an-engine.md", "toml").replace("project.entry-points.", "")
    done = run_matrix_with_plugin(tmp_path, entry_points.replace('"', ""), "compressed-ddp")
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"cases: (\d+) agree with DDP\n", done.stdout)[1]) >= 4


@pytest.mark.usefixtures("warm_start")
def test_the_docs_check_takes_one_file_and_one_line(tmp_path):
    for package in ("harness", "components_to_test"):
        shutil.copytree(DOCS.parent / package, tmp_path / package)
    (tmp_path / "harness/checks/zero_loss.py").write_text(code_block("contributing.md", "python"))
    table, line = tmp_path / "harness/case.py", code_blocks("contributing.md", "py")[-1]
    table.write_text(table.read_text().replace("CHECKS = {\n", "CHECKS = {\n" + line))
    words = "-m harness check simple_net --engine fsdp2 --check zero_loss --clip 1"
    command = [sys.executable, *words.split()]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
    assert re.search("zero_loss-fsdp2.* agrees with DDP", output)


@pytest.mark.usefixtures("warm_start")
def test_a_broken_adapter_fails_a_test_of_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from harness.engines.torch.drivers.ddp import DDP\n"
        "class Unnamed(DDP): pass\n"
        "class Clashing(DDP): name, axes = 'mine-clashing', {'optimizer': ('a', 'b')}\n"
        "class Refusing(DDP): name, refusal = 'mine-refusing', lambda *_: 'never'\n"
    )
    kinds = ("Unnamed", "Clashing", "Refusing", "Absent")
    entries = "".join(f"mine-{kind.lower()} = mine:{kind}\n" for kind in kinds)
    done = run_matrix_with_plugin(tmp_path, f"[shardcheck.engines]\n{entries}", "mine-")
    assert "dist tests: 4 failed" in done.stdout
    causes = ("must set name", "own settings: optimizer", "this case: never", "cannot be imported")
    assert [cause for cause in causes if cause not in done.stdout] == []
