import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import check
from harness.case import Case
from harness.judge.verdict import CannotJudge
from harness.ranks.gpus import Gpus
from harness.run import memory
from harness.run.memory import GIB, Size, need_of
from harness.workload.model import Model
from harness.workload.probes import probe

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


def test_a_gpu_keeps_the_scores_of_float64_attention():
    fused = Size(10**8, activation_bytes=GIB)
    unfused = fused._replace(float64_scores=16 * 32 * 2048**2)
    assert need_of(case(), unfused, 8).gpu > need_of(case(), fused, 8).gpu + 15 * GIB
    assert need_of(case(), unfused, 0) == need_of(case(), fused, 0)


def components(build, shape):
    batches = [(torch.randn(shape), torch.randn(shape)) for _ in range(8)]
    return lambda checkpoint=False: build(), batches, batches, torch.optim.Adam, nn.MSELoss()


def attending():
    def build():
        layers = (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(3))
        return nn.Sequential(*layers)

    return components(build, (1, 256, 8))


def test_the_scores_that_are_counted_are_what_unfused_attention_keeps():
    fused = probe(Model(attending), torch.device("cpu"), None)
    with sdpa_kernel(SDPBackend.MATH):
        unfused = probe(Model(attending), torch.device("cpu"), None)
    a_layer = 2 * 256**2
    assert (memory.size_of(fused).float64_scores, unfused.fused_scores) == ((3 + 2) * a_layer, 0)
    kept = unfused.activation_bytes - fused.activation_bytes
    assert kept == pytest.approx(4 * 3 * a_layer, rel=0.05)


def short_of_memory(is_short):
    class Greedy(nn.Linear):
        def forward(self, x):
            if is_short(x):
                torch.empty(2**60, dtype=torch.uint8)
            return super().forward(x)

    return components(lambda: Greedy(4, 4), (2, 4))


def always_short():
    return short_of_memory(lambda x: True)


def short_in_float64():
    return short_of_memory(lambda x: x.dtype == torch.float64)


def short_in_the_truth():
    return short_of_memory(
        lambda x: x.dtype == torch.float64 and torch.distributed.get_world_size() > 1
    )


@pytest.mark.parametrize(
    ("model", "activity"),
    [
        ("always_short", "running .* without any engine"),
        ("short_in_float64", "running the model in float64"),
        ("short_in_the_truth", "computing the true gradient"),
    ],
)
def test_running_out_of_memory_is_named(model, activity):
    with pytest.raises(CannotJudge, match=f"^ran out of memory while {activity}"):
        check(f"{__file__}:{model}", "ddp")
