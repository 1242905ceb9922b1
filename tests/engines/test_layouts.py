"""What the registry makes of live models, and which of them `compare` refuses."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import check
from harness.engines.catalog import missing_library
from harness.engines.colossalai.drivers.gemini import ColossalGemini
from harness.engines.colossalai.drivers.hybrid import ColossalHybrid
from harness.engines.deepspeed.drivers.engine import DeepSpeed
from harness.engines.layouts import Unreadable, is_instance, layout_of, modules_in
from harness.engines.megatron.drivers.engine import Megatron
from harness.engines.torch.drivers.fsdp2 import FSDP2
from harness.ranks import run_on_ranks
from harness.topology import Groups, Topology

LIBRARIES_IMPORTED = """
import sys, torch
before = set(sys.modules)
from harness.engines.layouts import layout_of
layout_of(torch.nn.Linear(1, 1))
heavy = ("colossalai", "deepspeed", "lightning", "megatron", "torch.distributed.")
print([name for name in set(sys.modules) - before if name.startswith(heavy)])
"""


def test_the_registry_imports_no_library():
    words = [sys.executable, "-c", LIBRARIES_IMPORTED]
    assert subprocess.check_output(words, text=True, timeout=120) == "[]\n"


class DistributedDataParallel(nn.Sequential):
    """Has the name of torch's, as Megatron's and Apex's do."""


def test_a_class_is_not_known_by_its_name():
    model = DistributedDataParallel(nn.Linear(2, 2))
    assert is_instance(model, "torch.nn", "Sequential")
    assert not is_instance(model, "torch.nn.parallel", "DistributedDataParallel")
    assert not is_instance(model, "never_imported", "DistributedDataParallel")
    layout = layout_of(model)
    assert (layout.engine, layout.settings, layout.groups) == ("", {}, Groups())
    assert not layout.is_replicated  # only the real DDP vouches for that
    assert list(layout.reader.parameters) == ["0.weight", "0.bias"]


class HidesItself(nn.Sequential):
    def modules(self):
        return self[0].modules()


def test_a_wrapper_that_hides_itself_is_found():
    model = HidesItself(nn.Linear(2, 2))
    assert modules_in(model) == [model, model[0]]


def holder_of(**weights):
    holder = nn.Module()
    for name, weight in weights.items():
        holder.register_parameter(name, nn.Parameter(weight))
    return holder


def require_true_regions(mesh, fully_shard):
    """Each element is its own index, so a shard shows where it lies."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    def require(model, whole):
        region, values, _ = layout_of(model).reader.masters()["weight"]
        assert (region.shape, values.tolist()) == (whole.shape, region.of(whole).tolist())

    even, uneven = torch.arange(48.0).view(12, 4), torch.arange(15.0).view(5, 3)
    fused = _StridedShard(0, split_factor=3)
    for whole, placements in [
        (uneven, [Shard(0), Shard(0)]),
        (uneven, [Shard(1), Shard(1)]),  # the last rank holds nothing
        (uneven, [Shard(1), Shard(0)]),
        (even, [_StridedShard(0, split_factor=2), Shard(0)]),
        (even, [Replicate(), fused]),
    ]:
        require(holder_of(weight=distribute_tensor(whole, mesh, placements)), whole)
    for whole, placement in [(uneven, Shard(0)), (even, fused)]:
        model = holder_of(weight=distribute_tensor(whole, mesh["tp"], [placement]))
        require(fully_shard(model, mesh=mesh["shard"]), whole)

    misdescribed = DTensor.from_local(even, mesh["tp"], [Shard(0)], shape=(20, 4), stride=(4, 1))
    with pytest.raises(Unreadable, match="holds 48 elements of weight"):
        layout_of(holder_of(weight=misdescribed))


def require_experts(mesh, fully_shard):
    """They lie on the dimension that is named "tp"."""
    from torch.distributed.tensor import Shard, distribute_tensor

    def experts(*shape):
        return holder_of(weight=distribute_tensor(torch.zeros(shape), mesh["tp"], [Shard(0)]))

    ranks = tuple(mesh["tp"].mesh.tolist())
    stacked = layout_of(experts(4, 2, 2))
    assert (stacked.groups, stacked.undecided) == (Groups(expert=ranks), ranks)
    beside_fsdp = nn.Sequential(nn.Linear(2, 2), fully_shard(experts(8, 2), mesh=mesh["shard"]))
    flat = layout_of(fully_shard(beside_fsdp, mesh=mesh._flatten()))
    assert (flat.groups, flat.undecided) == (Groups(expert=ranks), ())
    assert flat.engine == "FSDP2 with expert parallelism"


def torch_layouts(env):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from harness.engines.torch.drivers.device_meshes import device_mesh
    from harness.engines.torch.drivers.fsdp2_sharding import fsdp2_api

    mesh = device_mesh("cpu", {"shard": 2, "tp": 2})
    fully_shard = fsdp2_api().fully_shard

    def split():
        return parallelize_module(nn.Linear(4, 4), mesh["tp"], ColwiseParallel())

    def first_fsdp(module, **mesh):
        return FullyShardedDataParallel(module, device_id=env.device, use_orig_params=True, **mesh)

    ddp = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    ddp.register_comm_hook(None, fp16_compress_hook)
    assert layout_of(ddp).dtypes == (torch.float16,)
    require_true_regions(mesh, fully_shard)
    require_experts(mesh, fully_shard)
    found = [
        layout_of(ddp),
        layout_of(ddp, ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=1)),
        layout_of(first_fsdp(nn.Linear(4, 4))),
        layout_of(fully_shard(nn.Linear(4, 4), mesh=mesh)),
        layout_of(fully_shard(split(), mesh=mesh["shard"])),
        layout_of(split()),
        layout_of(first_fsdp(split(), device_mesh=mesh["shard"])),
        layout_of(nn.parallel.DistributedDataParallel(split(), device_mesh=mesh["shard"])),
    ]
    return [
        (layout.engine, layout.groups.tensor, layout.is_replicated, layout.shares_updates)
        for layout in found
    ]


def test_torchs_layouts_on_four_ranks():
    assert run_on_ranks(torch_layouts, world_size=4, timeout=240)[3] == [
        ("DDP", (), True, False),
        ("ZeroRedundancyOptimizer", (), False, True),
        ("FSDP", (), False, False),
        ("FSDP2", (), False, False),  # both dimensions of its mesh are data-parallel
        ("FSDP2 with tensor parallelism", (2, 3), False, False),
        ("tensor parallelism", (2, 3), False, False),
        ("FSDP with tensor parallelism", (2, 3), False, False),
        ("DDP with tensor parallelism", (2, 3), False, False),
    ]


def require_groups(driver, of_last_rank):
    """The topology must also agree with the library on which ranks share their batches."""
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, driver.groups)
    assert by_rank[-1] == of_last_rank
    topology = Topology(dict(enumerate(by_rank)))
    assert topology.place(dist.get_rank()).data == driver.placement.data_rank
    assert len(topology.data_ranks) == driver.placement.data_size


class TorchPipeline(FSDP2):
    def __init__(self, job):
        super().__init__(job)
        require_groups(self, Groups(pipeline=(1, 3)))


class DeepSpeedPipeline(DeepSpeed):
    def __init__(self, job):
        super().__init__(job)
        require_groups(self, Groups(pipeline=(1, 3)))


class Hybrid(ColossalHybrid):
    def __init__(self, job):
        super().__init__(job)
        if self.options["parallel"] == "sp":
            require_groups(self, Groups(context=(2, 3)))
        else:
            require_groups(self, Groups(tensor=(2, 3), pipeline=(1, 3)))


class SplitGemini(ColossalGemini):
    def __init__(self, job):
        super().__init__(job)
        require_groups(self, Groups(tensor=(2, 3)))


class MegatronExperts(Megatron):
    def __init__(self, job):
        super().__init__(job)
        require_groups(self, Groups(pipeline=(1, 3), expert=(2, 3)))


@pytest.mark.parametrize(
    ("driver", "model", "options", "settings"),
    [
        (TorchPipeline, "lora", {"parallelism": "pp"}, {"accumulate": 2}),
        (DeepSpeedPipeline, "awkward_shapes", {"pipeline": True, "stage": 1}, {}),
        (Hybrid, "gpt2", {"parallel": "tp_pp"}, {"accumulate": 2}),
        (Hybrid, "llama", {"parallel": "sp", "sequence_parallelism_mode": "all_to_all"}, {}),
        (SplitGemini, "llama", {"tp_size": 2}, {"precision": "bf16"}),
        (MegatronExperts, "mixtral", {"pp": 2, "ep": 2}, {"backend": "emulated"}),
    ],
)
def test_a_librarys_groups_on_four_ranks(driver, model, options, settings):
    if missing := missing_library(driver):
        pytest.skip(missing)
    check(model, driver, options=options, world_size=4, steps=1, mend=True, **settings)


HYBRID_ZERO = """
import colossalai, torch
from colossalai.booster import Booster
from colossalai.booster.plugin import HybridParallelPlugin
from transformers import LlamaConfig, LlamaModel

colossalai.launch_from_torch()
sizes = dict(vocab_size=64, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
model = LlamaModel(LlamaConfig(num_attention_heads=2, attn_implementation="eager", **sizes))
booster = Booster(plugin=HybridParallelPlugin(tp_size=1, pp_size=1, zero_stage=1, precision="bf16"))
model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
for tokens in torch.randint(64, (2, 4, 8)).cuda():
    booster.backward(model(input_ids=tokens)[0][..., 0].mean(), optimizer)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.skipif(bool(missing_library(ColossalHybrid)), reason="needs colossalai")
def test_compare_reads_the_hybrid_plugins_zero(tmp_path):
    (tmp_path / "train.py").write_text(HYBRID_ZERO)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "train.py"]
    words = [sys.executable, "-m", "harness", "compare", "--backend", "emulated"]
    words += ["--baseline", "none", "--", *launch]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 steps of ColossalAI's hybrid plugin in bf16" in done.stdout
