"""`shardcheck bugs`, and the known bugs that a divergence is said to fit."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from harness.ledger.releases import Measured, Seen

GROWTH = "deepspeed-growth-step-halves-gradient"
CONFIG = Path(__file__).parents[2] / "examples" / "ds_config.json"


def test_it_lists_what_a_configuration_meets_and_how_to_avoid_it(shardcheck):
    status, output = shardcheck("bugs --engine deepspeed --release 0.20.3 --set stage=2")
    assert status == 1
    own = output.partition(f"  {GROWTH}\n")[2]
    assert "The gradient is halved" in own
    assert "a step that grows the loss scale" in own
    assert "deepspeed-stage-3-growth-step-halves-norm" not in output
    assert "nearest release without any:" in output
    assert GROWTH not in shardcheck("bugs --engine deepspeed --release 0.20.3 --precision bf16")[1]


def test_a_config_file_decides_the_stage_and_the_precision(shardcheck):
    _, output = shardcheck(f"bugs --engine deepspeed --release 0.20.3 --engine-config {CONFIG}")
    assert "silently wrong results on deepspeed 0.20.3" in output
    assert GROWTH not in output
    assert "deepspeed-stage-0-never-scales-loss" not in output


def test_a_release_that_was_not_measured_is_not_called_clean(shardcheck):
    _, output = shardcheck("bugs --engine deepspeed --release 9.9 --set stage=2")
    assert GROWTH in output.partition("not measured on this release")[2]


@pytest.mark.parametrize(
    "words",
    [
        "--engine nope",
        "--engine deepspeed --release new",
        "--script nope",
        "--engine ddp --accumulate 0",
    ],
)
def test_wrong_usage(shardcheck, words):
    assert shardcheck(f"bugs {words}")[0] == 2


@pytest.mark.parametrize(
    "words",
    [
        "bugs --engine deepspeed --set stage=3",
        "check simple_net --engine nope",
        "check simple_net --engine deepspeed --set stagee=3",
        "check simple_nett --engine deepspeed",
        "check simple_net --engine fsdp2 --world-size 0",
    ],
)
def test_it_does_not_wait_for_torch(words):
    code = f"""
import sys
from harness.cli.main import main
status = main({words.split()})
print(status, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout.split()[-2:] == ["1" if words.startswith("bugs") else "2", "False"]


def test_the_names_that_are_known_without_torch_are_the_registrys():
    from components_to_test.registry import non_distributed_component_funcs as registry
    from harness.workload.built_in_names import built_in_names
    from harness.workload.finding import is_built_in

    assert built_in_names() == list(filter(is_built_in, registry.names()))


def test_between_two_measured_releases_only_agreeing_ends_tell():
    seen = {"1.0": Seen.NO_BUG, "1.2": Seen.BUG, "1.5": Seen.BUG, "1.6": Seen.NO_BUG}
    measured = Measured({Version(release): each for release, each in seen.items()})
    on = [measured.on(Version(release)) for release in ("0.9", "1.1", "1.3", "1.6", "1.7")]
    assert on == [Seen.UNKNOWN, Seen.UNKNOWN, Seen.BUG, Seen.NO_BUG, Seen.UNKNOWN]


def test_check_names_a_known_crash(shardcheck):
    status, output = shardcheck("check t5 --engine fsdp --set wrap=layers --precision bf16")
    assert status == 125
    assert "fits the known bug t5-hidden-state-in-master-dtype-crash" in output


@pytest.mark.parametrize(
    ("release", "is_listed"),
    [("0.17.5", False), ("0.18.2", True), ("0.18.3", False), ("99", False)],
)
def test_a_bug_of_older_releases_is_listed_on_those_alone(shardcheck, release, is_listed):
    _, output = shardcheck(f"bugs --engine deepspeed --set stage=2 --release {release}")
    assert ("deepspeed-stage-2-keeps-last-micro-batch" in output) == is_listed


def said(shardcheck, words):
    return " ".join(shardcheck(f"bugs --engine {words}")[1].split())


def test_how_the_loop_is_written_is_left_open_unless_it_is_set(shardcheck):
    needs = "needs: an epoch whose last step has fewer micro-batches"
    assert needs in said(shardcheck, "accelerate --release 1.16.0")
    assert needs not in said(shardcheck, "accelerate --release 1.16.0 --set short_last_step=false")


def test_the_advice_leads_to_no_bug_that_is_as_certain_nor_to_a_newer_option(shardcheck):
    output = said(shardcheck, "deepspeed --set stage=2 --accumulate 8 --release 0.17.6")
    advice = output.partition("deepspeed-stage-2-keeps-last-micro-batch")[2].split("releases:")[0]
    assert "accumulation 1" in advice
    assert "offload_optimizer true" not in advice
    assert "torch_autocast true" not in output
    output = said(shardcheck, "deepspeed --set stage=2 --precision bf16 --release 0.17.6")
    assert "fp32" not in output.partition("deepspeed-bf16-steps-on-inf")[2].split("releases:")[0]


def test_the_nearest_release_is_never_one_with_the_listed_bugs(shardcheck):
    output = said(shardcheck, "lightning --set strategy=deepspeed --release 2.6.6")
    assert "without any: none is known; the fault is in" in output
    output = said(shardcheck, "deepspeed --set stage=2 --release 0.18.2")
    assert "without any: none is known; 0.20.4 has the fewest" in output


def test_more_ranks_than_the_matrix_has_meet_the_same_bugs(shardcheck):
    output = said(shardcheck, "fsdp2 --set parallelism=tp --release 2.8.0 --world-size 16")
    assert "fsdp2-gloo-average-is-a-sum" in output


def test_check_names_a_known_bug_at_an_accumulation_that_the_matrix_lacks(shardcheck):
    pytest.importorskip("deepspeed")
    _, output = shardcheck(
        "check alternating_branches --engine deepspeed --set stage=1 --set overlap_comm=true "
        "--accumulate 6"
    )
    assert "fits the known bug deepspeed-overlap-leaves-a-layer-unreduced" in output


@pytest.fixture
def asks(shardcheck, tmp_path):
    def ask(config, flags=""):
        file = tmp_path / "config.json"
        file.write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
        return shardcheck(
            f"bugs --engine deepspeed --release 0.20.3 --engine-config {file} {flags}"
        )

    return ask


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": {"type": "Lamb"}},
        {"optimizer": {"type": "OneBitAdam"}},
        {"optimizer": {"type": "Adam", "params": {"amsgrad": True}}},
        {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 8},
        {"gradient_accumulation_steps": 100_000},
        {"torch_autocast": {"enabled": True}},
        {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}},
    ],
)
def test_a_config_that_check_cannot_run_gets_its_list(asks, config):
    status, output = asks(config)
    assert status == 1
    assert "deepspeed-universal-loses-frozen-weights" in output


def test_a_variant_of_an_optimizer_meets_its_bugs(asks):
    def config(**params):
        return {"optimizer": {"type": "Muon", "params": params}, "gradient_clipping": 1}

    assert asks(config(per_head_muon=True)) == asks(config())
    assert asks(config()) != asks(config() | {"optimizer": {"type": "Lamb"}})


def test_accumulation_follows_from_batch_sizes_only_for_known_ranks(asks):
    sizes = {"train_batch_size": 4096, "train_micro_batch_size_per_gpu": 1}
    assert asks(sizes) == asks({})
    ranks = "--world-size 4096"
    assert asks(sizes, ranks) == asks({"gradient_accumulation_steps": 1}, ranks)
    assert asks(sizes, ranks)[0] == 1
    assert asks(sizes, "--world-size 0")[0] == 2


def test_a_config_is_read_without_deepspeed(asks, monkeypatch):
    expected = asks({})
    monkeypatch.setitem(sys.modules, "hjson", None)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert asks({}) == expected


@pytest.mark.parametrize("engine", ["deepspeed", "colossalai-fsdp", "megatron", "fsdp"])
def test_it_names_no_flag_that_it_rejects(shardcheck, engine):
    flags = set(re.findall(r"--[a-z-]+", shardcheck("bugs --help")[1]))
    release = {"deepspeed": "0.20.3", "megatron": "0.16.1", "fsdp": "2.13.0"}.get(engine, "0.5.0")
    _, output = shardcheck(f"bugs --engine {engine} --release {release}")
    assert "needs:" in output
    assert set(re.findall(r"--[a-z-]+", output)) <= flags


@pytest.mark.parametrize(
    "words",
    ["deepspeed --set stage=0 --release 9.9", "megatron --release 0.1", "ddp --release 1.0"],
)
def test_a_release_on_which_nothing_was_measured_has_no_verdict(shardcheck, words):
    status, output = shardcheck(f"bugs --engine {words}")
    assert status == 125
    assert "nothing was measured" in output
    assert "none known" not in output
