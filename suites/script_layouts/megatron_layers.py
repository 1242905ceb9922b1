"""A model of a script's own from Megatron's tensor-parallel layers, with torch's optimizer."""

import argparse
import os

import torch
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from torch import Tensor, nn

parser = argparse.ArgumentParser()
parser.add_argument("--gate", choices=["strided", "unmarked"], help="fuse one into the first layer")
parser.add_argument("--fault", choices=["input", "output"], help="what one layer does not reduce")
args = parser.parse_args()

WORDS, WIDTH = 24, 16
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
ranks = torch.distributed.get_world_size()
parallel_state.initialize_model_parallel(ranks)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = ModelParallelConfig(tensor_model_parallel_size=ranks)
settings = {"config": config, "init_method": lambda weight: nn.init.normal_(weight, std=0.3)}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = tensor_parallel.ColumnParallelLinear(
            WIDTH,
            4 * WIDTH if args.gate else 2 * WIDTH,
            stride=2 if args.gate == "strided" else 1,
            **settings,
        )
        self.down = tensor_parallel.RowParallelLinear(
            2 * WIDTH, WIDTH, bias=True, input_is_parallel=True, skip_bias_add=False, **settings
        )

    def forward(self, hidden: Tensor) -> Tensor:
        wide, _ = self.up(self.norm(hidden))
        output, _ = self.down(nn.functional.glu(wide) if args.gate else wide.tanh())
        return hidden + output


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = tensor_parallel.VocabParallelEmbedding(WORDS, WIDTH, **settings)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = tensor_parallel.ColumnParallelLinear(
            WIDTH, WORDS, gather_output=True, **settings
        )

    def forward(self, tokens: Tensor) -> Tensor:
        logits, _ = self.head(self.blocks(self.embedding(tokens)))
        return logits


model = Model().cuda()
if args.fault == "input":
    up = model.get_submodule("blocks.1.up")
    vars(up).update(allreduce_dgrad=False, disable_grad_reduce=True)
elif args.fault == "output":  # as if an average had been taken for the sum
    down = model.get_submodule("blocks.1.down")
    down.register_forward_hook(lambda _, inputs, output: (output[0] / ranks, None))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
text = torch.randint(WORDS, (16, 8, 7), generator=torch.Generator().manual_seed(0))
for batch in text.cuda():
    logits = model(batch[:, :-1])
    nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
