"""Distils one tiny Llama into another with a subclass of the Hugging Face Trainer."""

import argparse
from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8, help="samples per rank and micro-batch")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--declare-mean", action="store_true", help="say that the loss is a plain mean")
args = parser.parse_args()

torch.manual_seed(0)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(40, (32, 12))]
config = LlamaConfig(
    vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
student, teacher = LlamaForCausalLM(config), LlamaForCausalLM(config).eval()


class Distiller(Trainer):
    def compute_loss(self, model: nn.Module, inputs: dict, **unused: Any) -> torch.Tensor:
        with torch.no_grad():
            wanted = teacher(inputs["input_ids"]).logits.softmax(-1)
        output = model(**inputs)
        return output.loss + nn.functional.cross_entropy(output.logits.mT, wanted.mT)


settings = TrainingArguments(
    output_dir="out",
    use_cpu=True,
    per_device_train_batch_size=args.batch,
    gradient_accumulation_steps=args.accumulate,
    num_train_epochs=1,
    learning_rate=0.003,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Distiller(model=student, args=settings, train_dataset=samples)
if args.declare_mean:
    trainer.model_accepts_loss_kwargs = False
trainer.train()
