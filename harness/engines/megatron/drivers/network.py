"""Builds this rank's parts of Megatron's `GPTModel`, from Megatron's own layers."""

import itertools
import math
from typing import Any

from harness.case import Options
from harness.engines.megatron import standins
from harness.engines.megatron.declarations.grid import Grid
from harness.engines.megatron.drivers.architecture import Architecture
from harness.engines.protocol import Job
from harness.judge.verdict import CannotJudge
from harness.workload.objective import DTYPES


def build_networks(job: Job, options: Options, grid: Grid, architecture: Architecture) -> list[Any]:
    """One for each of this stage's chunks, all with one config."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    model_parallel_cuda_manual_seed(job.case.seed)
    config = _config(job, options, grid, architecture.config)
    if config.sequence_parallel:
        standins.install_marked_norms(job.env.device)
    # Alike in the run that saves and in the one that loads, as Megatron-FSDP needs it.
    multiple = math.lcm(*(Grid.of(options, reshards).tp for reshards in (False, True)))
    padded = math.ceil(architecture.network["vocab_size"] / multiple) * multiple
    stage, networks = parallel_state.get_pipeline_model_parallel_rank(), []
    for chunk in range(grid.chunks):
        virtual = {"vp_stage": chunk} if grid.chunks > 1 else {}
        network = GPTModel(
            config,
            _block_spec(config, virtual),
            **architecture.network | {"vocab_size": padded},
            pre_process=(stage, chunk) == (0, 0),
            post_process=(stage, chunk) == (grid.pp - 1, grid.chunks - 1),
            parallel_output=False,  # the model's own criterion takes whole logits
            **virtual,
        )
        networks.append(network.to(job.env.device))
    return networks


def _config(job: Job, options: Options, grid: Grid, architecture: dict[str, Any]) -> Any:
    from megatron.core.transformer import TransformerConfig

    dtype, layers = DTYPES[job.case.precision], architecture["num_layers"]
    groups = architecture.get("num_query_groups", architecture["num_attention_heads"])
    divided = {
        "groups of attention heads": (groups, grid.tp),
        "hidden features": (architecture["ffn_hidden_size"], grid.tp),
        "layers": (layers, grid.pp),
        "experts": (architecture.get("num_moe_experts", 1), grid.ep),
    }
    for what, (count, ranks) in divided.items():
        if count % ranks:
            raise CannotJudge(f"{ranks} ranks do not divide the model's {count} {what}")
    settings: dict[str, Any] = {}
    if job.case.recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform"}
        settings |= {"recompute_num_layers": 1}
    if grid.chunks > 1:
        settings |= {
            "virtual_pipeline_model_parallel_size": grid.chunks,
            "pipeline_model_parallel_layout": _interleaved(layers, grid.pp * grid.chunks),
            # With two stages, a batch of transfers could not tell a rank's two peers apart.
            "overlap_p2p_comm": True,
            "batch_p2p_comm": False,
        }
    return TransformerConfig(
        **architecture,
        **settings,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        fp16=job.case.precision == "fp16",
        bf16=job.case.precision == "bf16",
        use_cpu_initialization=True,  # as transformers computes the rotary frequencies
        tensor_model_parallel_size=grid.tp,
        sequence_parallel=bool(options["sequence_parallel"]) and grid.tp > 1,
        pipeline_model_parallel_size=grid.pp,
        deallocate_pipeline_outputs=True,
        expert_model_parallel_size=grid.ep,
        expert_tensor_parallel_size=grid.expert_tp,
        moe_token_dispatcher_type=options["token_dispatcher"],
    )


def _interleaved(layers: int, parts: int) -> list[list[str]]:
    """The embedding and the head count as layers, so that two layers make four parts."""
    units = ["embedding", *["decoder"] * layers, "loss"]
    ends = [len(units) * part // parts for part in range(parts + 1)]
    return [units[start:stop] for start, stop in itertools.pairwise(ends)]


def _block_spec(config: Any, virtual: dict[str, int]) -> Any:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import transformer_block
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    layer = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    norm = standins.MarkedNorm if config.sequence_parallel else WrappedTorchNorm
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    count = transformer_block.get_num_layers_to_build(config, **virtual)
    return transformer_block.TransformerBlockSubmodules([layer] * count, layer_norm=norm)
