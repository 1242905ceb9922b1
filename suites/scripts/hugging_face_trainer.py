"""A tiny Llama under Hugging Face's Trainer."""

import os
from typing import Any

import torch
import transformers

from suites.scripts import common


class StopAfterAnEpoch(transformers.TrainerCallback):
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = control.should_training_stop = True


def main() -> None:
    args = common.parse()
    sharding: dict[str, Any] = {}
    if args.stage:
        automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
        config = common.zero_config(args.stage) | dict.fromkeys(automatic, "auto")
        config |= {"gradient_accumulation_steps": "auto"}
        sharding["deepspeed"] = config | {name: {"enabled": "auto"} for name in ("fp16", "bf16")}
    elif args.strategy != "ddp":  # as `accelerate launch` does for a config with fsdp_version
        os.environ["FSDP_VERSION"] = "2" if args.strategy == "fsdp2" else "1"
        os.environ["FSDP_STATE_DICT_TYPE"] = "SHARDED_STATE_DICT"
        sharding["fsdp"] = "full_shard auto_wrap"
    settings = transformers.TrainingArguments(
        output_dir=args.out,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.accumulate,
        average_tokens_across_devices=not args.tokens_by_rank,
        bf16=args.precision == "bf16",
        fp16=args.precision == "fp16",
        num_train_epochs=common.EPOCHS,
        learning_rate=0.003,
        weight_decay=0.1,
        seed=args.seed,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        **sharding,
    )
    shape = {"hidden_size": common.WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=common.VOCABULARY, num_hidden_layers=2, **shape)
    trainer = transformers.Trainer(
        train_dataset=common.texts(args),
        model=transformers.LlamaForCausalLM(config),
        args=settings,
        data_collator=common.padded,
        callbacks=[StopAfterAnEpoch()] * args.save,
    )
    trainer.train(resume_from_checkpoint=args.resume)


if __name__ == "__main__":
    main()
