"""A tiny GPTModel under Megatron-Core, for its reproducers. Needs a GPU for each rank."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core import distributed as wrappers
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from launching import join_group, on_ranks

SHARDED = {"use_distributed_optimizer": True}
EXPERTS: dict[str, Any] = {
    "num_moe_experts": 2,
    "add_bias_linear": False,
    "moe_router_load_balancing_type": "none",
}
LENGTH = 8


def fsdp(strategy: str = "optim_grads_params", **settings: Any) -> dict[str, Any]:
    named = {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": strategy}
    return SHARDED | named | settings


class Training:
    """Every rank gets the same batch, so no way of sharding may change the gradient."""

    def __init__(
        self,
        ddp: Mapping[str, Any] = {},
        dtype: torch.dtype = torch.float32,
        optimizer: Mapping[str, Any] = {},
        **model: Any,
    ) -> None:
        halves = {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
        self.config = config = TransformerConfig(
            **{"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4},
            **{"hidden_dropout": 0, "attention_dropout": 0, "use_cpu_initialization": True},
            **{"params_dtype": dtype, "finalize_model_grads_func": wrappers.finalize_model_grads},
            **halves | model,
        )
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=config.expert_model_parallel_size,
            num_distributed_optimizer_instances=ddp.get("num_distributed_optimizer_instances", 1),
        )
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
        self.network = GPTModel(config, spec, vocab_size=37, max_sequence_length=LENGTH).cuda()
        inner = Float16Module(config, self.network) if any(halves.values()) else self.network
        is_fsdp = ddp.get("use_megatron_fsdp")
        wrapper = FullyShardedDataParallel if is_fsdp else wrappers.DistributedDataParallel
        self.model = wrapper(config, wrappers.DistributedDataParallelConfig(**ddp), inner)
        settings = {"lr": 0.01, "initial_loss_scale": 512, "hysteresis": 1, "params_dtype": dtype}
        settings["use_distributed_optimizer"] = self.model.ddp_config.use_distributed_optimizer
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(**settings, **halves, **optimizer), [self.model]
        )
        config.grad_scale_func = self.optimizer.scale_loss
        if self.model.ddp_config.overlap_grad_reduce:
            config.no_sync_func = self.model.no_sync

    def backward(self) -> None:
        tokens = torch.arange(LENGTH)[None].cuda()

        def forward(_: Any, model: Any) -> Any:
            losses = model(tokens, tokens, None, labels=tokens + 1)
            return losses, lambda losses: (losses.mean(), {})

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        sizes = {"num_microbatches": 1, "seq_length": LENGTH, "micro_batch_size": 1}
        get_forward_backward_func()(
            forward_step_func=forward, data_iterator=None, model=self.model, **sizes
        )

    def step(self) -> float:
        """Returns the norm of the gradient."""
        self.backward()
        return self.optimizer.step()[1]

    def state(self, form: str = "dp_reshardable", is_loading: bool = False) -> dict[str, Any]:
        is_fsdp = form == "fsdp_dtensor"
        model = {"model": self.model.state_dict() if is_fsdp else self.network.sharded_state_dict()}
        metadata = {"distrib_optim_sharding_type": form, "chained_optim_avoid_prefix": True}
        own = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return model | {"optimizer": own}

    def save(self, folder: Path, form: str = "dp_reshardable") -> None:
        dist_checkpointing.save(self.state(form), str(folder))

    def load(self, folder: Path, form: str = "dp_reshardable") -> None:
        loaded = dist_checkpointing.load(self.state(form, is_loading=True), str(folder))
        self.model.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])


def differs(what: str, actual: float, expected: float) -> bool:
    print(f"{what}: expected {expected:.4g}, got {actual:.4g}")
    return not abs(actual - expected) <= 0.02 * abs(expected)


def _rank(rank: int, world_size: int, folder: Path, function: Callable[[Path], bool]) -> bool:
    torch.compiler.set_stance("force_eager")
    vars(moe_utils).setdefault("te_general_gemm", None)  # which the router lacks without that
    torch.cuda.set_device(rank)
    (folder / "checkpoint").mkdir(exist_ok=True)
    join_group("nccl", rank, world_size, folder)
    return function(folder / "checkpoint")


def run(function: Callable[[Path], bool], world_size: int) -> bool:
    """Whether `function(empty_folder)` says on any rank that the bug shows."""
    return on_ranks(_rank, world_size, function)
