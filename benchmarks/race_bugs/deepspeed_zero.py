"""ZeRO with overlapped communication."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from common import STEPS, WIDTH, join_ranks, loss_of, network
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--large-head", action="store_true", help="larger than a bucket")
parser.add_argument("--side-stream", action="store_true", help="compute off the default stream")
parser.add_argument("--side-block", type=int, help="compute this one on a stream of its own")
args = parser.parse_args()


class OnSideStream(nn.Module):
    """Its block's backward pass and gradient hooks run on that stream too."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.stream = block, torch.cuda.Stream()
        # A gradient's accumulator stays on the stream that it was made on.
        with torch.cuda.stream(self.stream):
            self.accumulators = [p.view_as(p).grad_fn.next_functions for p in block.parameters()]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outer = torch.cuda.current_stream()
        self.stream.wait_stream(outer)
        x.record_stream(self.stream)
        with torch.cuda.stream(self.stream):
            y = self.block(x)
        outer.wait_stream(self.stream)
        y.record_stream(outer)
        return y


join_ranks()
if args.side_stream:
    torch.cuda.set_stream(torch.cuda.Stream())
model = network()
if args.side_block is not None:
    model[args.side_block] = OnSideStream(model[args.side_block])
if args.large_head:
    model.append(nn.Linear(WIDTH, 200).cuda())
zero = {
    "stage": args.stage,
    "overlap_comm": True,
    "contiguous_gradients": True,
    "reduce_bucket_size": 2200,  # It holds two blocks.
}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={"train_micro_batch_size_per_gpu": 16, "zero_optimization": zero},
)
for _ in range(STEPS):
    engine.backward(loss_of(engine))
    engine.step()
dist.destroy_process_group()
