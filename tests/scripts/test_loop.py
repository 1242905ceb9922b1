"""Faults planted in a hand-written loop, and what must not be taken for one."""

import pytest

from harness.judge.verdict import Outcome

RESUMED = ("--steps 2 --save saved", "--resume saved")


def first_fault(result):
    assert result.verdict.findings, str(result)
    finding = result.verdict.findings[0]
    return finding.quantity, finding.step, finding.cause


@pytest.mark.parametrize(
    ("both", "flags", "quantity", "step", "cause"),
    [
        (
            "--steps 2",
            "--layout zero-redundancy --accumulate 4 --fault undivided",
            *("gradient", 1, "4.00 times the baseline's: not divided by the accumulation steps"),
        ),
        (
            "--steps 2 --clip 0.01",
            "--layout ddp --accumulate 4 --fault undivided",
            *("gradient norm", 1, "before clipping, the gradient is 4.00 times"),
        ),
        ("--clip 0.1", "--layout fsdp --fault shard_clip", "gradient", 1, "its own shard"),
        (
            "--steps 2",
            "--layout fsdp2 --meta --fault lost_buffer",
            "gradient",
            1,
            "meta device: gain",
        ),
        ("--shuffle", "--layout ddp --fault no_set_epoch", "samples", 4, "set_epoch"),
        (
            "--steps 3",
            "--layout ddp --fault fast_schedule",
            "learning rate",
            2,
            "once for each rank",
        ),
    ],
)
def test_a_fault_that_needs_a_baseline(loop, both, flags, quantity, step, cause):
    found = first_fault(result := loop(flags, both=both))
    assert not result.known  # the script's own fault is laid at no engine's door
    assert found[:2] == (quantity, step)
    assert cause in found[2]


@pytest.mark.parametrize(
    ("flags", "quantity", "cause"),
    [
        ("--layout plain", "replicas", "rank 1 steps with another gradient than rank 0"),
        ("--layout ddp --fault same_samples", "samples", "rank 1 read the same samples as rank 0"),
        ("--layout fsdp2 --fault early_optimizer", "update", "built before the model is wrapped"),
        ("--layout fsdp --optimizer own", "update", "was given flat shards"),
    ],
)
def test_a_fault_that_needs_none(loop, flags, quantity, cause):
    result = loop(flags, baseline=None)
    assert first_fault(result)[0] == quantity
    assert cause in first_fault(result)[2]
    assert "not judged: the gradient itself" in str(result)


def test_momentum_that_is_lost_in_a_resume_on_other_ranks(loop):
    flags = "--layout fsdp2 --batch 12 --fault lost_state"
    result = loop(f"{flags} {RESUMED[0]}", f"{flags} {RESUMED[1]} --ranks 3", baseline=None)
    cause = "momentum (exp_avg) is zero after the resume"
    assert first_fault(result) == ("optimizer state", 3, cause)


@pytest.mark.parametrize(
    ("both", "launches", "engine", "backend"),
    [
        (
            "--steps 4 --model language --optimizer muon --clip 0.3",
            [f"--layout fsdp2 --compile {flags}" for flags in RESUMED],
            *("FSDP2", "gloo"),
        ),
        (
            "--steps 8 --precision fp16 --optimizer fused",
            ["--layout tp --ranks 4 --accumulate 2"],
            *("FSDP2 with tensor parallelism", "gloo"),
        ),
        ("--steps 3 --precision bf16", ["--layout offload3"], "DeepSpeed ZeRO-3", "gloo"),
        ("--steps 3 --precision bf16", ["--layout gemini"], "ColossalAI Gemini", "emulated"),
    ],
)
def test_a_right_loop_agrees_in_every_gradient(loop, both, launches, engine, backend):
    result = loop(*launches, both=both, backend=backend)
    assert result.verdict.outcome is Outcome.AGREES, str(result)
    assert result.engine == engine
    judged = {
        measure.tensor for measure in result.verdict.measures if measure.quantity == "gradient"
    }
    assert {"first.weight", "blocks.1.down.bias"} <= judged


def test_a_baseline_that_must_differ_does_not_blame_the_command(loop):
    verdict = loop("--layout ddp", both="--steps 2 --model batch_norm").verdict
    assert verdict.outcome is Outcome.CANNOT_JUDGE
    assert "batch norm takes" in verdict.doubts[0]


def test_noise_is_paired_with_the_samples_that_one_process_reads_in_another_order(loop):
    verdict = loop("--layout ddp", both="--steps 2 --model noisy").verdict
    assert verdict.outcome is Outcome.AGREES
    assert verdict.notes[0].endswith("the random numbers")
