"""Engines that lack an option, a part of their checkpoint, or the state that is looked for."""

import pytest
import torch
from torch.multiprocessing import ProcessRaisedException

from harness.case import Case
from harness.engines.catalog import engine_class, why_unavailable
from harness.engines.deepspeed.drivers.config_validation import knows
from harness.engines.deepspeed.drivers.process_state import ProcessState
from harness.engines.torch.drivers.fsdp2 import FSDP2
from harness.engines.versions import find_library, has_name
from harness.judge.verdict import CannotJudge
from harness.ranks import run_on_ranks
from harness.run.api import make_case
from harness.run.imports import for_the_matrix
from harness.run.lacking import rest_of
from harness.run.rank_errors import said_by_a_rank
from harness.run.runner import run_case
from harness.workload.probing import traits_of

DeepSpeed = engine_class("deepspeed")


class SavesNoModule(DeepSpeed):
    def save(self, directory):
        super().save(directory)
        torch.distributed.barrier()
        if self.job.env.rank == 0:
            (file,) = directory.rglob("*model_states.pt")
            saved = torch.load(file, weights_only=False)
            torch.save({key: part for key, part in saved.items() if key != "module"}, file)


class RenamesItsPartitions(DeepSpeed):
    def __init__(self, job):
        super().__init__(job)
        del self.engine.optimizer.bit16_groups_flat


class LooksAmiss(FSDP2):
    def read_checkpoint(self, directory):
        return torch.load(directory / "elsewhere.pt")


class LacksOffloading(FSDP2):
    @classmethod
    def unsupported(cls, case):
        return "offloading" if case.options.get("cpu_offload") else None


def test_a_checkpoint_without_a_part_is_the_engines_fault():
    case = make_case("simple_net", "deepspeed", {"stage": 1}, check="checkpoint")
    with pytest.raises(ProcessRaisedException) as raised:
        run_case(case, SavesNoModule)
    said = said_by_a_rank(raised.value, CannotJudge)
    assert "deepspeed saved a checkpoint that lacks a part (it has no entry 'module')" in said


def test_a_part_that_has_only_moved_is_no_divergence():
    verdict = run_case(make_case("simple_net", "fsdp2", {}, check="checkpoint"), LooksAmiss).verdict
    assert not verdict.findings
    assert verdict.doubts == ("the checkpoint could not be read: it has no file elsewhere.pt",)


def test_state_that_is_not_where_it_was_cannot_be_judged():
    with pytest.raises(ProcessRaisedException) as raised:
        run_case(make_case("simple_net", "deepspeed", {"stage": 1}), RenamesItsPartitions)
    said = said_by_a_rank(raised.value, CannotJudge)
    assert "deepspeed does not keep its state where" in said
    assert "bit16_groups_flat" in said


def keys_known(_, keys):
    return [knows(tuple(key.split(".")), True) for key in keys]


@pytest.mark.parametrize(
    ("engine", "options"), [("colossalai-zero", {}), ("lightning", {"strategy": "gemini"})]
)
def test_a_library_that_this_torch_cannot_import_is_a_skip(monkeypatch, engine, options):
    if not find_library("colossalai"):
        pytest.skip("colossalai is not installed")
    case = Case(model="simple_net", engine=engine, options=options)
    assert not why_unavailable(engine_class(engine), case)
    monkeypatch.delattr(torch.jit, "script")
    monkeypatch.setattr("harness.engines.catalog.has_name", has_name.__wrapped__)
    reason = why_unavailable(engine_class(engine), case)
    assert reason.startswith("not in these releases: colossalai")
    assert "torch.jit.script" in reason


def test_one_engines_autocast_is_not_left_to_the_next(monkeypatch):
    autocast = pytest.importorskip("deepspeed.runtime.torch_autocast")
    monkeypatch.setattr(autocast, "TORCH_AUTOCAST_INITIALIZED", False, raising=False)
    first = ProcessState()
    with first.in_place():
        autocast.TORCH_AUTOCAST_INITIALIZED = True
    with ProcessState().in_place():
        assert not autocast.TORCH_AUTOCAST_INITIALIZED
    with first.in_place():
        assert autocast.TORCH_AUTOCAST_INITIALIZED


def test_a_key_that_deepspeed_rejects_or_passes_over_is_not_known():
    keys = {
        "prescale_gradients": True,
        "from_the_future": False,
        "zero_optimization.overlap_comm": True,
        "zero_optimization.from_the_future": False,
        "bf16.immediate_grad_update": True,
        "bf16.from_the_future": False,
    }
    preload = for_the_matrix(DeepSpeed.preload)
    assert run_on_ranks(keys_known, [*keys], world_size=1, preload=preload) == [[*keys.values()]]


def test_the_other_options_of_a_case_run_without_the_one_that_is_lacked():
    kept = {"parallelism": "fsdp", "wrap": "layers"}
    case = Case(model="nested_model", engine="fsdp2", options={**kept, "cpu_offload": True})
    traits = traits_of(case.model)
    assert rest_of(case, LacksOffloading, traits).options == kept
    assert rest_of(case, FSDP2, traits, lacked=["cpu_offload"]).options == kept
    assert rest_of(case, FSDP2, traits, lacked=["cpu_offload", "wrap"]) is None
