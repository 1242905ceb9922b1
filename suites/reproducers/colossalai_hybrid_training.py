"""What the reproducers of HybridParallelPlugin share: tiny models, and one step of plain SGD."""

import tempfile
from typing import Any
from unittest.mock import Mock

import torch
import torch.distributed as dist
from torch import Tensor

from colossalai_on_cpu import Boosted

SEQUENCE_LENGTH = 8
BATCH_SIZE = 2


def tiny_model(
    family: str, vocabulary: int = 128, layers: int = 4, attention: str = "eager", **settings: Any
) -> Any:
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
        **settings,
    )
    for name in vars(config):
        if "drop" in name:
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    head = "SequenceClassification" if family == "bert" else "CausalLM"
    model_class = getattr(transformers, f"AutoModelFor{head}")
    return model_class.from_config(config, attn_implementation=attention).train()


def tiny_mixtral() -> Any:
    """Each token goes to both of its experts, whose gradient is a fair share of the whole."""
    return tiny_model(
        "mixtral", layers=2, num_local_experts=2, num_key_value_heads=4, initializer_range=0.2
    )


def batch_for(model: Any, micro_batches: int) -> dict[str, Tensor]:
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (micro_batches * BATCH_SIZE, SEQUENCE_LENGTH))
    labels = tokens[:, 0] % 2 if model.config.model_type == "bert" else tokens
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def boost(model: Any, groups: Any = None, **options: Any) -> Boosted:
    from colossalai.accelerator import get_accelerator
    from colossalai.booster import Booster
    from colossalai.booster.plugin import HybridParallelPlugin, MoeHybridParallelPlugin
    from colossalai.kernel.extensions import FlashAttentionSdpaCudaExtension
    from colossalai.pipeline import p2p

    if dist.get_backend() == "gloo":
        torch.Tensor.cuda = lambda self: self  # type: ignore[method-assign, assignment, misc]
        cpu = get_accelerator()
        torch.cuda.set_device, cpu.manual_seed = Mock(), torch.manual_seed
        cpu.get_rng_state, cpu.set_rng_state = torch.get_rng_state, torch.set_rng_state
        p2p._check_for_nccl_hccl_backend = lambda group: False
        FlashAttentionSdpaCudaExtension.is_available = lambda self: True
    defaults = {"tp_size": 1, "pp_size": 1, "precision": "fp32"}
    plugin_class = MoeHybridParallelPlugin if "ep_size" in options else HybridParallelPlugin
    booster = Booster(plugin=plugin_class(**defaults | options))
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


def looks_ahead(family: str, attention: str = "sdpa", **options: Any) -> bool:
    """Whether the logits of the first token depend on the last one."""
    boosted = boost(tiny_model(family, attention=attention), **options)
    model = boosted.model  # whose groups last only as long as its plugin
    device = next(model.parameters()).device
    batch = {key: ids.to(device) for key, ids in batch_for(model.unwrap(), 1).items()}
    with torch.no_grad():
        before = model(**batch).logits[:, 0]
        batch["input_ids"][:, -1] //= 2
        change = (model(**batch).logits[:, 0] - before).abs().max().item()
    print(f"rank {dist.get_rank()}: expected the first logits to stay, actual change {change:.3g}")
    return change > 1e-6


def save(boosted: Boosted) -> None:
    with tempfile.TemporaryDirectory() as folder:
        boosted.booster.save_model(boosted.model, f"{folder}/model.pt")
        boosted.booster.save_optimizer(boosted.optimizer, f"{folder}/optimizer.pt")
