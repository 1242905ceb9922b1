"""Trains a tiny Llama with the Hugging Face Trainer and AdamW, optionally under DeepSpeed ZeRO."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank and micro-batch")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--zero", type=int, choices=[1, 2], help="ZeRO stage; without it, no DeepSpeed")
parser.add_argument("--out", default="out")
args = parser.parse_args()

if args.zero:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # on CPU, spares a slow optional build
    )

torch.manual_seed(0)
samples = []
for tokens in torch.randint(1, 40, (48, 12)):
    labels = tokens.clone()
    labels[0] = -100  # nothing predicts the first token
    samples.append({"input_ids": tokens, "labels": labels})

config = LlamaConfig(
    vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
model = LlamaForCausalLM(config)
deepspeed_config = {
    "zero_optimization": {"stage": args.zero, "reduce_bucket_size": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
settings = TrainingArguments(
    output_dir=args.out,
    use_cpu=True,
    deepspeed=deepspeed_config if args.zero else None,
    per_device_train_batch_size=args.batch,
    gradient_accumulation_steps=args.accumulate,
    num_train_epochs=1,
    optim="adamw_torch",
    learning_rate=0.003,
    weight_decay=0.1,
    lr_scheduler_type="cosine",
    max_grad_norm=0.5,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model=model, args=settings, train_dataset=samples)
trainer.train()

flat = torch.cat([p.detach().flatten() for p in model.parameters()]).double()
if trainer.is_world_process_zero():
    checksum = flat @ torch.arange(len(flat)).double().cos()
    wrapper, steps = type(trainer.model_wrapped).__name__, trainer.state.global_step
    print(f"final: norm {flat.norm():.6f} checksum {checksum:.6f} ({steps} steps, {wrapper})")
