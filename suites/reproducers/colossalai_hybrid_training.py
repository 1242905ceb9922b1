"""What the reproducers of HybridParallelPlugin share: tiny models, and one step of plain SGD."""

import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist
from colossalai_on_cpu import Boosted, end_with_bug
from torch import Tensor

SEQUENCE_LENGTH = 8
BATCH_SIZE = 2
HUNG_AFTER_SECONDS = 10
TIMEOUT_SECONDS = 120


def tiny_model(family: str, vocabulary: int = 128, layers: int = 4) -> Any:
    """No dropout, and the same weights at every call."""
    import transformers

    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=vocabulary,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=4,
        num_hidden_layers=layers,
        use_cache=False,
    )
    for name in vars(config):
        if "drop" in name:
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    head = "SequenceClassification" if family == "bert" else "CausalLM"
    model_class = getattr(transformers, f"AutoModelFor{head}")
    return model_class.from_config(config, attn_implementation="eager").train()


def batch_for(model: Any, micro_batches: int) -> dict[str, Tensor]:
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (micro_batches * BATCH_SIZE, SEQUENCE_LENGTH))
    labels = tokens[:, 0] % 2 if model.config.model_type == "bert" else tokens
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def boost(model: Any, groups: Any = None, **options: Any) -> Boosted:
    from colossalai.accelerator import get_accelerator
    from colossalai.booster import Booster
    from colossalai.booster.plugin import HybridParallelPlugin
    from colossalai.kernel.extensions import FlashAttentionSdpaCudaExtension
    from colossalai.pipeline import p2p

    if dist.get_backend() == "gloo":
        torch.Tensor.cuda = lambda self: self  # type: ignore[method-assign, assignment, misc]
        cpu = get_accelerator()
        torch.cuda.set_device = cpu.get_rng_state = cpu.set_rng_state = cpu.manual_seed = Mock()
        p2p._check_for_nccl_hccl_backend = lambda group: False
        FlashAttentionSdpaCudaExtension.is_available = lambda self: True
    defaults = {"tp_size": 1, "pp_size": 1, "precision": "fp32"}
    booster = Booster(plugin=HybridParallelPlugin(**defaults | options))
    optimizer = torch.optim.SGD(groups or model.parameters(), lr=1.0, momentum=0.9)
    return Boosted(booster, *booster.boost(model, optimizer)[:2])


def sequence_parallel(mode: str) -> dict[str, Any]:
    return {"tp_size": 2, "enable_sequence_parallelism": True, "sequence_parallelism_mode": mode}


def zero_bubble(micro_batches: int) -> dict[str, Any]:
    """Two stages of two tensor-parallel ranks each."""
    from colossalai.pipeline.schedule.v_schedule import PipelineGraph

    graph = PipelineGraph(2, micro_batches, 1, 1, 1, 1, f_mem=2, b_mem=-1, w_mem=-1)
    pipeline = {"pp_size": 2, "num_model_chunks": 2, "num_microbatches": micro_batches}
    return {"tp_size": 2, "pp_style": "zbv", "scheduler_nodes": graph.get_v_schedule(), **pipeline}


def train_step(boosted: Boosted, micro_batches: int = 1) -> None:
    booster, model, optimizer = boosted
    batch = batch_for(model.unwrap(), micro_batches)
    if booster.plugin.pp_size > 1:
        booster.execute_pipeline(iter([batch]), model, lambda output, _: output.loss, optimizer)
    else:
        device = next(model.parameters()).device
        for index in range(micro_batches):
            part = {key: ids.chunk(micro_batches)[index].to(device) for key, ids in batch.items()}
            booster.backward(model(**part).loss / micro_batches, optimizer)
    optimizer.step()


def step_is_wrong(family: str, tensor: str, micro_batches: int = 1, **options: Any) -> bool:
    """Holds the step of one tensor, on the ranks that have it, to the plain model's."""
    plain = tiny_model(family)
    plain(**batch_for(plain, micro_batches)).loss.backward()
    expected = plain.get_parameter(tensor).grad

    boosted = boost(tiny_model(family), **options)
    before = {name: value.clone() for name, value in boosted.model.unwrap().state_dict().items()}
    train_step(boosted, micro_batches)
    after = boosted.model.unwrap().state_dict()
    if tensor not in after:
        return False
    actual = (before[tensor].float() - after[tensor].float()).cpu()
    error = ((actual - expected).norm() / expected.norm()).item()
    print(
        f"rank {dist.get_rank()}, {tensor}: expected a step of norm {expected.norm():.4g}, "
        f"actual {actual.norm():.4g}, off by {error:.1%}"
    )
    return error > 0.05


def save(boosted: Boosted) -> None:
    with tempfile.TemporaryDirectory() as folder:
        boosted.booster.save_model(boosted.model, f"{folder}/model.pt")
        boosted.booster.save_optimizer(boosted.optimizer, f"{folder}/optimizer.pt")


def fails(action: Callable[[], object]) -> bool:
    """An error ends the waiting peers too, and the script with status 1."""
    try:
        action()
    except Exception as error:
        print(f"rank {dist.get_rank()}: expected no error, actual {error!r}")
        end_with_bug()
    print(f"rank {dist.get_rank()}: no error, as expected")
    return False


def hangs(action: Callable[[], object], inside: str) -> bool:
    """Ends the script with status 1 if a rank stays in the function `inside`, 2 if elsewhere."""
    rank, acting_thread, finished = dist.get_rank(), threading.get_ident(), threading.Event()

    def watch() -> None:
        seconds_inside = 0
        for _ in range(TIMEOUT_SECONDS):
            if finished.wait(1):
                return
            stack = traceback.extract_stack(sys._current_frames()[acting_thread])
            seconds_inside = seconds_inside + 1 if any(f.name == inside for f in stack) else 0
            if seconds_inside == HUNG_AFTER_SECONDS:
                print(f"rank {rank}: expected to finish, actual {seconds_inside} s in {inside}")
                end_with_bug()
        print(f"rank {rank}: timed out, but not in {inside}", flush=True)
        os._exit(2)

    everyone = dist.new_group(backend="gloo")
    threading.Thread(target=watch, daemon=True).start()
    action()
    # A rank that left would turn the wait of its peers into an error.
    dist.barrier(everyone)
    finished.set()
    print(f"rank {rank}: finished, as expected")
    return False
