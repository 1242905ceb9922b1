"""A LightningModule under Lightning's Trainer."""

import argparse
import os
from typing import Any

import lightning
import torch
from lightning.pytorch import strategies
from torch.utils.data import DataLoader

from suites.scripts import common


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = common.TextModel()

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            from torch.distributed.fsdp import fully_shard

            for module in (*self.model.blocks, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.model(**batch)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, common.schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def strategy_for(args: argparse.Namespace) -> Any:
    if args.stage:
        sizes = {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
        return strategies.DeepSpeedStrategy(stage=args.stage, **sizes)
    if args.strategy == "fsdp":
        return strategies.FSDPStrategy(auto_wrap_policy={common.Block})
    if args.strategy == "fsdp2":
        return strategies.ModelParallelStrategy(args.ranks, tensor_parallel_size=1)
    return "ddp" if args.ranks > 1 else "auto"


def main() -> None:
    args = common.parse()
    loader = DataLoader(
        common.texts(args), args.micro_batch, shuffle=True, collate_fn=common.padded
    )
    trainer = lightning.Trainer(
        devices=args.ranks,
        strategy=strategy_for(args),
        precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[args.precision],
        accumulate_grad_batches=args.accumulate,
        max_epochs=common.EPOCHS - args.save,
        default_root_dir=args.out,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    checkpoint = os.path.join(args.out, "last.ckpt")
    trainer.fit(Module(), loader, ckpt_path=checkpoint if args.resume else None)
    if args.save:
        trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    main()
