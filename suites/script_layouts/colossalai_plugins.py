"""A small language model under ColossalAI's hybrid, MoE or Gemini plugin, or in plain torch."""

import argparse
import os
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--plugin", choices=["hybrid", "moe", "gemini"], default="hybrid")
parser.add_argument(
    "--model", choices=["llama", "classifier", "gpt2", "bert", "mixtral"], default="llama"
)
parser.add_argument("--tied", action="store_true")
for axis in ("tp", "pp", "sp", "ep"):
    parser.add_argument(f"--{axis}", type=int, default=1)
parser.add_argument("--sequence", choices=["split_gather", "ring", "all_to_all"])
parser.add_argument("--schedule", choices=["1f1b", "interleaved", "zbv"], default="1f1b")
parser.add_argument("--zero", type=int, default=0)
parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
parser.add_argument("--clip", type=float, default=0.0)
parser.add_argument("--fault", choices=["column", "norm", "tie", "expert", "detach"])
args = parser.parse_args()

BATCH, MICRO_BATCHES, VOCABULARY = 8, 2, 100  # Shardformer pads the vocabulary to 128


def build_model() -> Any:
    layers = 2 if args.schedule == "1f1b" else 4
    common: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "tie_word_embeddings": args.tied,
        "initializer_range": 0.1,
        "use_cache": False,
        "attn_implementation": "eager",
    }
    if args.model == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=16, **common))
    common |= {"intermediate_size": 48, "num_key_value_heads": 2}
    if args.model == "bert":
        bert = transformers.BertConfig(max_position_embeddings=16, **common)
        return transformers.BertForSequenceClassification(bert)
    if args.model == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**common))
    if args.model == "classifier":
        llama = transformers.LlamaConfig(pad_token_id=0, **common)
        return transformers.LlamaForSequenceClassification(llama)
    # Each token goes to both experts, so that no rounding can change its route.
    config = transformers.MixtralConfig(num_local_experts=2, num_experts_per_tok=2, **common)
    return transformers.MixtralForCausalLM(config)


def build_plugin() -> Any:
    from colossalai.booster import plugin
    from colossalai.pipeline.schedule.v_schedule import PipelineGraph

    common: dict[str, Any] = {
        "tp_size": args.tp,
        "precision": args.precision,
        "max_norm": args.clip,
        "initial_scale": 256,
    }
    if args.plugin == "gemini":
        return plugin.GeminiPlugin(min_chunk_size_m=0.05, search_range_m=0.01, **common)
    common |= {"pp_size": args.pp, "zero_stage": args.zero, "pp_style": args.schedule}
    if args.sequence:
        common |= {"enable_sequence_parallelism": True, "sequence_parallelism_mode": args.sequence}
        common |= {"sp_size": args.sp}
    if args.pp > 1:
        common["num_microbatches"] = MICRO_BATCHES
        common["overlap_communication"] = False  # or ZeRO's step races with its reduction
        common["num_model_chunks"] = 1 if args.schedule == "1f1b" else 2
    if args.schedule == "zbv":
        costs = {"f_cost": 1, "b_cost": 1, "w_cost": 1, "c_cost": 1}
        graph = PipelineGraph(args.pp, MICRO_BATCHES, f_mem=2, b_mem=-1, w_mem=-1, **costs)
        common["scheduler_nodes"] = graph.get_v_schedule()
    if args.plugin == "moe":
        return plugin.MoeHybridParallelPlugin(ep_size=args.ep, **common)
    return plugin.HybridParallelPlugin(**common)


def plant_fault(model: Any, boosted: Any) -> None:
    if args.fault == "tie":  # the stages do not sum the embedding's gradient
        boosted.sync_shared_params = lambda: None
        return
    layer = model.model.layers[1]
    if args.fault == "column":  # the input's gradient is not summed over the ranks
        column = layer.mlp.up_proj
        column.forward = lambda hidden: nn.functional.linear(hidden, column.weight)
    elif args.fault == "norm":  # its gradient is not summed over the parts of a sequence
        layer.input_layernorm.weight.partial_derived = False
    elif args.fault == "expert":  # its gradient is summed over the ranks, and not averaged
        for weight in layer.block_sparse_moe.experts[1].parameters():
            weight.register_hook(lambda gradient: gradient * args.ep)
    elif args.fault == "detach":
        down = layer.mlp.down_proj
        down.forward = lambda hidden: nn.functional.linear(hidden, down.weight.detach())


torch.manual_seed(0)
text = torch.randint(1, VOCABULARY, (64, 16))
labels = text[:, 0] % 2 if args.model in ("classifier", "bert") else text
samples: Any = [{"input_ids": x, "labels": y} for x, y in zip(text, labels, strict=True)]

if "RANK" not in os.environ:
    model = build_model().cuda()
    optimizer: Any = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in DataLoader(samples, BATCH):
        model(**{key: value.cuda() for key, value in batch.items()}).loss.backward()
        if args.clip:
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizer.zero_grad()
else:
    import colossalai
    from colossalai.booster import Booster
    from colossalai.nn.optimizer import HybridAdam

    colossalai.launch_from_torch(seed=0)
    model = build_model().cuda()
    adam = HybridAdam if args.plugin == "gemini" else torch.optim.AdamW
    optimizer = adam(model.parameters(), lr=1e-3, weight_decay=0.01)
    booster = Booster(plugin=build_plugin())
    replicas = int(os.environ["WORLD_SIZE"]) // (args.tp * args.pp * args.sp)
    loader = booster.plugin.prepare_dataloader(samples, batch_size=BATCH // replicas)
    boosted, optimizer, *_ = booster.boost(model, optimizer)
    if args.fault:
        plant_fault(model, boosted)
    for batch in loader:
        batch = {key: value.cuda() for key, value in batch.items()}
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        if args.pp > 1:
            booster.execute_pipeline(iter([batch]), boosted, lambda out, _: out.loss, optimizer)
        else:
            booster.backward(boosted(**batch).loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
