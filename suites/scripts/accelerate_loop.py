"""A loop with Accelerate, as its guide to accumulation writes it."""

import argparse
from typing import Any

import accelerate
import torch
from torch.utils.data import DataLoader

from suites.scripts import common


def plugin_for(args: argparse.Namespace) -> dict[str, Any]:
    if args.stage:
        config = common.zero_config(args.stage) | {"train_micro_batch_size_per_gpu": "auto"}
        config |= {"gradient_accumulation_steps": args.accumulate, "gradient_clipping": 0.0}
        return {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=config)}
    if args.strategy == "ddp":
        return {}
    is_second = args.strategy == "fsdp2"
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2 if is_second else 1,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
        state_dict_type="SHARDED_STATE_DICT",
        use_orig_params=None if is_second else True,
    )
    return {"fsdp_plugin": plugin}


def main() -> None:
    args = common.parse()
    accelerator = accelerate.Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision=args.precision.replace("fp32", "no"),
        gradient_accumulation_steps=args.accumulate,
        step_scheduler_with_optimizer=False,
        dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=True),
        **plugin_for(args),
    )
    loader = DataLoader(
        common.texts(args), args.micro_batch, shuffle=True, collate_fn=common.padded
    )
    model = common.TextModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if args.resume:
        accelerator.load_state(args.out)
    for epoch in range(args.resume, common.EPOCHS - args.save):
        loader.set_epoch(epoch)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * common.schedule(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch))
                optimizer.step()
                optimizer.zero_grad()
    if args.save:
        accelerator.save_state(args.out)
    accelerator.end_training()


if __name__ == "__main__":
    main()
