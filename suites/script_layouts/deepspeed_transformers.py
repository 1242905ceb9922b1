"""A model of transformers under DeepSpeed's AutoTP or AutoEP, or in plain torch."""

import argparse
import os
from typing import Any

import torch
import transformers
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--model", choices=["llama", "phi3", "mixtral"], default="llama")
parser.add_argument("--tied", action="store_true")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--ep", type=int, default=0, help="AutoEP's ranks, or 0 to leave it off")
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--clip", type=float, default=0.0)
parser.add_argument("--fault", action="store_true", help="one input's gradient is not summed")
args = parser.parse_args()

BATCH, VOCABULARY = 8, 50
ADAM: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}

torch.manual_seed(0)
batches = torch.randint(VOCABULARY, (8, BATCH, 12))
model_config = transformers.AutoConfig.for_model(
    args.model,
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=2,  # each token goes to both, so that no rounding can change its route
    tie_word_embeddings=args.tied,
    initializer_range=0.1,
    pad_token_id=None,
    use_cache=False,
)
model: Any = transformers.AutoModelForCausalLM.from_config(model_config)

if "RANK" not in os.environ:
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for tokens in batches:
        model(input_ids=tokens, labels=tokens).loss.backward()
        if args.clip:
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizer.zero_grad()
else:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPU, spares a slow build
    config: dict[str, Any] = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True, **ADAM}},
        "gradient_clipping": args.clip,
        "bf16": {"enabled": args.bf16},
        "zero_optimization": {"stage": args.zero, "reduce_bucket_size": 10_000},
    }
    if args.tp > 1:
        config["tensor_parallel"] = {"autotp_size": args.tp}
    if args.tp > 1 and args.model == "phi3":  # whose gate and up projections are one weight
        fused = {"partition_type": "column", "shape": [2, -1], "partition_dim": 0}
        specs = [
            {"patterns": [r".*gate_up_proj\.weight$"], **fused},
            {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
        ]
        partition = {"use_default_specs": False, "layer_specs": specs}
        config["tensor_parallel"]["partition_config"] = partition
    if args.ep:
        config["expert_parallel"] = {
            "enabled": True,
            "autoep_size": args.ep,
            "moe_layer_pattern": r"model\.layers\.\d+\.block_sparse_moe",
            "router_pattern": "gate",
            "expert_pattern": "experts",
            "expert_w1": "w1",
            "expert_w2": "w2",
            "expert_w3": "w3",
            "num_experts_attr": "num_local_experts",
            "top_k_attr": "num_experts_per_tok",
            "use_grouped_mm": False,
        }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    for layer in model.model.layers if args.ep else ():
        # Before transformers 5, Mixtral's layers expect the router's logits too.
        layer.block_sparse_moe.register_forward_hook(lambda _, inputs, output: (output, None))
    if args.fault:
        column = model.model.layers[1].mlp.up_proj
        column.forward = lambda hidden: nn.functional.linear(hidden, column.weight)
    replicas = int(os.environ["WORLD_SIZE"]) // args.tp
    for batch in batches:
        tokens = batch.chunk(replicas)[int(os.environ["RANK"]) // args.tp].to(engine.device)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
