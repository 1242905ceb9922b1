"""Fine-tunes GPT-2 (124M) for ten steps, alone or under DDP."""

import os

import torch
import torch.distributed as dist
import transformers

BATCH, LENGTH, STEPS = 4, 128, 10


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
    if ranks > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    stream = torch.Generator().manual_seed(0)
    for batch in torch.randint(50_000, (STEPS, BATCH, LENGTH), generator=stream):
        model(batch[rank::ranks], labels=batch[rank::ranks]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
