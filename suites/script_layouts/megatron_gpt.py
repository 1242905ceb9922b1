"""Megatron-Core's GPTModel, under its own schedules. Every layout draws other initial weights."""

import argparse
import functools
import importlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, transformer_block
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
for axis in ("tp", "cp", "pp", "ep"):
    parser.add_argument(f"--{axis}", type=int, default=1)
parser.add_argument("--chunks", type=int, help="chunks on each stage")
parser.add_argument("--sp", action="store_true")
parser.add_argument("--experts", type=int)
parser.add_argument("--gated", action="store_true", help="with grouped queries and an untied head")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--loss-scale", type=float, default=2.0**10)
parser.add_argument("--zero", action="store_true", help="the distributed optimizer")
parser.add_argument("--overlap", action="store_true")
parser.add_argument("--gather-in-step", action="store_true")
parser.add_argument("--fsdp", help="Megatron-FSDP's sharding strategy")
parser.add_argument("--torch-optimizer", action="store_true")
parser.add_argument("--clip", type=float, default=0.5)
parser.add_argument(
    "--fault", choices=["input", "norm", "tied", "experts", "gather", "clip", "seed"]
)
args = parser.parse_args()

BATCH, MICRO_BATCH, WORDS, LENGTH = 8, 2, 37, 8


class Norm(nn.LayerNorm):
    """Megatron takes torch's under sequence parallelism only with this mark on its weights."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel


class GatheringAttention(nn.Module):
    """Megatron's own attention under context parallelism needs Transformer Engine."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, **_: Any
    ) -> Tensor:
        group = parallel_state.get_context_parallel_group()
        key, value = (
            tensor_parallel.gather_from_sequence_parallel_region(tensor, group=group)
            for tensor in (key, value)
        )
        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) / math.sqrt(query.shape[-1])
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
        return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2)


def build_network(chunk: int | None) -> Any:
    layer = get_gpt_layer_local_spec(num_experts=args.experts)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    if args.cp > 1:
        layer.submodules.self_attention.submodules.core_attention = GatheringAttention
    layers = [layer] * transformer_block.get_num_layers_to_build(config, chunk)
    stage = parallel_state.get_pipeline_model_parallel_rank(), chunk or 0
    return GPTModel(
        config,
        transformer_block.TransformerBlockSubmodules(layers, layer_norm=Norm),
        vocab_size=math.ceil(WORDS / (8 * args.tp)) * 8 * args.tp,
        max_sequence_length=LENGTH,
        pre_process=stage == (0, 0),
        post_process=stage == (args.pp - 1, (args.chunks or 1) - 1),
        share_embeddings_and_output_weights=not args.gated,
        vp_stage=chunk,
    ).cuda()


def plant_fault(layer: Any) -> None:
    if args.fault == "input":  # the gradient of its input is not summed
        layer.mlp.linear_fc1.allreduce_dgrad = False
        layer.mlp.linear_fc1.disable_grad_reduce = True
    elif args.fault == "norm":
        layer.pre_mlp_layernorm.weight.sequence_parallel = False
    elif args.fault == "experts":
        for parameter in layer.mlp.experts.parameters():
            parameter.register_hook(lambda gradient: gradient * args.ep)
    elif args.fault == "clip":  # each rank's shard is taken for a replica, and counted once
        layer.mlp.linear_fc2.weight.tensor_model_parallel = False


def wrap(network: Any, is_first: bool) -> Any:
    ddp_config = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=args.dtype != "float16",
        use_distributed_optimizer=args.zero,
        overlap_grad_reduce=args.overlap,
        overlap_param_gather=args.overlap,
        bucket_size=2000,
        use_megatron_fsdp=bool(args.fsdp),
        data_parallel_sharding_strategy=args.fsdp or "no_shard",
    )
    if config.fp16 or config.bf16:
        network = Float16Module(config, network)
    kind = FullyShardedDataParallel if args.fsdp else distributed.DistributedDataParallel
    return kind(config, ddp_config, network, disable_bucketing=args.gather_in_step or not is_first)


def forward(batches: Iterator[list[Tensor]], chunk: Any) -> tuple[Tensor, Any]:
    everywhere = torch.arange(LENGTH, device="cuda")
    positions = everywhere.chunk(args.cp)[parallel_state.get_context_parallel_rank()]
    tokens, labels = (tensor.cuda()[:, positions] for tensor in next(batches))
    hidden = (everywhere > positions[:, None])[None, None]
    output = chunk(tokens, positions.expand_as(tokens), hidden, labels=labels)
    return output, lambda losses: (losses.float().sum(), torch.tensor(losses.numel()).cuda(), {})


torch.compiler.set_stance("force_eager")  # Megatron compiles its activations, which takes long
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(
    args.tp,
    args.pp,
    args.chunks,
    context_parallel_size=args.cp,
    expert_model_parallel_size=args.ep,
)
seed = 100 * parallel_state.get_pipeline_model_parallel_rank()
torch.manual_seed(seed)
tensor_parallel.model_parallel_cuda_manual_seed(seed, tp_rank=0 if args.fault == "seed" else None)

dtype = getattr(torch, args.dtype)
precision = {"params_dtype": dtype, "fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
config = TransformerConfig(
    **precision,
    num_layers=4,
    hidden_size=16,
    num_attention_heads=4,
    num_query_groups=2 if args.gated else 4,
    gated_linear_unit=args.gated,
    init_method_std=0.2,
    num_moe_experts=args.experts,
    moe_token_dispatcher_type="alltoall",
    add_bias_linear=not args.experts,
    tensor_model_parallel_size=args.tp,
    sequence_parallel=args.sp,
    context_parallel_size=args.cp,
    pipeline_model_parallel_size=args.pp,
    virtual_pipeline_model_parallel_size=args.chunks,
    pipeline_dtype=dtype,
    overlap_p2p_comm=bool(args.chunks),
    batch_p2p_comm=not args.chunks,
    expert_model_parallel_size=args.ep,
    finalize_model_grads_func=distributed.finalize_model_grads,
)
networks = [build_network(chunk) for chunk in (range(args.chunks) if args.chunks else [None])]
for layer in (layer for network in networks for layer in network.decoder.layers):
    if layer.layer_number == 3:
        plant_fault(layer)
chunks = [wrap(network, is_first=network is networks[0]) for network in networks]
if args.fault == "tied":
    finalizing = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    vars(finalizing)["_allreduce_word_embedding_grads"] = lambda *_: None
elif args.fault == "gather":
    chunks[-1].start_param_sync = lambda: None
if args.overlap:
    config.no_sync_func = [c.no_sync for c in chunks] if args.chunks else chunks[0].no_sync

parameters = [parameter for network in networks for parameter in network.parameters()]
if args.torch_optimizer:
    optimizer: Any = torch.optim.AdamW(parameters, lr=1e-2)
else:
    optimizer_config = OptimizerConfig(
        **precision,
        lr=1e-2,
        clip_grad=args.clip,
        initial_loss_scale=args.loss_scale,
        hysteresis=1,
        use_distributed_optimizer=args.zero,
        overlap_param_gather_with_optimizer_step=args.gather_in_step,
    )
    optimizer = get_megatron_optimizer(optimizer_config, chunks)
    config.grad_scale_func = optimizer.scale_loss

text = torch.randint(WORDS, (512, LENGTH + 1), generator=torch.Generator().manual_seed(0))
dataset, replicas = (
    TensorDataset(text[:, :-1], text[:, 1:]),
    parallel_state.get_data_parallel_group(),
)
sampler: Any = DistributedSampler(dataset, replicas.size(), replicas.rank(), shuffle=False)
batches = [iter(DataLoader(dataset, MICRO_BATCH, sampler=sampler)) for _ in chunks]
run_schedule = functools.partial(
    get_forward_backward_func(),
    forward_step_func=forward,
    num_microbatches=BATCH // MICRO_BATCH // replicas.size(),
    seq_length=LENGTH,
    micro_batch_size=MICRO_BATCH,
)
for _ in range(len(dataset) // BATCH):
    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    run_schedule(data_iterator=batches, model=chunks)
    if args.torch_optimizer:
        for parameter in parameters:
            parameter.grad = parameter.main_grad
    optimizer.step()
