"""`shardcheck shrink`, on bugs of the real engines."""

import re

import pytest

from harness.run.api import make_case
from harness.shrink.script import run_script, script_of


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("warm_start")
def test_it_keeps_what_the_bug_needs_and_writes_a_script_that_shows_it(shardcheck, tmp_path):
    pytest.importorskip("deepspeed")
    status, output = shardcheck(
        "shrink --script bug.py -- nested_model --engine deepspeed --set stage=0 --precision fp16 "
        "--set prescale_gradients=true --accumulate 2 --two-groups --backend gloo"
    )
    assert status == 0, output
    smallest = re.search(r"smallest: shardcheck (.*)\n\Z", output)[1]
    assert "simple_net" in smallest
    assert "stage=0" in smallest
    assert not re.search("prescale|accumulate|two-groups", smallest)
    assert shardcheck(smallest)[0] == 1
    assert "script: bug.py" in output
    assert not re.search(
        r"(?m)^\s*(from|import) (harness|components)", (tmp_path / "bug.py").read_text()
    )


@pytest.mark.parametrize(
    ("engine", "backend"),
    [("fsdp", "emulated"), ("fsdp2", "gloo"), ("colossalai-zero", "emulated")],
)
@pytest.mark.usefixtures("warm_start")
def test_a_script_of_a_sound_case_finds_no_bug(engine, backend):
    from harness.ranks import settings

    with settings.overridden(backend=backend):
        status, said = run_script(script_of(make_case("simple_net", engine, {}, accumulate=2)))
    assert status == 0, said


@pytest.mark.parametrize(
    ("model", "engine", "options", "settings"),
    [
        (
            "simple_net",
            "fsdp2",
            {"parallelism": "hsdp", "replicate_only": True, "gradient_division": "factor"},
            {},
        ),
        ("alternating_branches", "colossalai-zero", {}, {"no_sync": True, "accumulate": 2}),
    ],
)
@pytest.mark.usefixtures("warm_start")
def test_a_script_shows_a_real_bug(model, engine, options, settings):
    status, said = run_script(script_of(make_case(model, engine, options, **settings)))
    assert status == 1, said


def test_what_does_not_fail_is_not_shrunk_and_no_file_is_overwritten(shardcheck, tmp_path):
    assert shardcheck("shrink -- simple_net --engine ddp")[0] == 125
    (tmp_path / "mine.py").write_text("mine")
    assert shardcheck("shrink --script mine.py -- simple_net --engine ddp")[0] == 2
    assert (tmp_path / "mine.py").read_text() == "mine"
