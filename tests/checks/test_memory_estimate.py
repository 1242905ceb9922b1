import pytest

from harness.case import Case
from harness.judge.verdict import CannotJudge
from harness.ranks.gpus import Gpus
from harness.run import memory
from harness.run.memory import GIB, Size, need_of

SEVEN_BILLION = Size(6_738_415_616, largest=131_072_000)


def case(engine="fsdp2", **settings):
    return Case(model="simple_net", engine=engine, precision="bf16", **settings)


def test_sharding_is_what_makes_a_large_model_fit_its_gpus():
    sharded, whole = (need_of(case(e, world_size=8), SEVEN_BILLION, 8) for e in ("fsdp2", "ddp"))
    assert sharded.gpu < 80e9 < whole.gpu


def test_ranks_that_share_a_gpu_need_more_of_it():
    alone, shared = (need_of(case(world_size=4), Size(10**8), gpus).gpu for gpus in (4, 1))
    assert shared > alone + 3 * GIB


def test_a_model_that_the_host_holds_is_refused_for_its_gpus(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(n_layer=48, architectures=["GPT2Model"]).save_pretrained(tmp_path)
    monkeypatch.setattr(memory, "available_bytes", lambda: 500 * GIB)
    monkeypatch.setattr(memory, "find_gpus", lambda: Gpus({"a": "", "b": ""}, memory=4 * GIB))
    with pytest.raises(CannotJudge, match=r"GiB on each GPU, which has 4\.0 GiB"):
        memory.traits_if_it_fits(Case(model=f"hf:{tmp_path}", engine="fsdp2", full_size=True))
