"""Sharded layers and losses, each with the mistakes that can be planted in it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.assertion.trial import Result, Trial, gathered, leaf, own, ranks, subject, summed

IGNORED = -100


@subject(
    "partial outputs not summed",
    "partial outputs averaged",
    "bias added on every rank",
    "input gradient not summed",
    "gradient shards joined in reverse",
)
def tensor_parallel_mlp(trial: Trial) -> Result:
    width, hidden = trial.size(8, 64), ranks() * trial.size(2, 16)
    x, dy = torch.randn(2, trial.size(2, 32), width)
    up, down = torch.randn(2, hidden, width) / width**0.5
    bias = torch.randn(width) / 10

    def reference(dtype: torch.dtype) -> dict[str, Tensor]:
        inputs, first = leaf(x, dtype), leaf(up, dtype)
        y = F.gelu(inputs @ first.T) @ down.to(dtype) + bias.to(dtype)
        gradients = torch.autograd.grad(y, (inputs, first), dy.to(dtype))
        return dict(zip(("y", "dx", "dw"), (y, *gradients), strict=True))

    dtype = trial.dtype
    inputs, first = leaf(x, dtype), leaf(own(up), dtype)
    part = F.gelu(inputs @ first.T) @ own(down).to(dtype)
    dx, dw = torch.autograd.grad(part, (inputs, first), dy.to(dtype))
    y = part if trial.has("partial outputs not summed") else summed(part)
    y = y / (ranks() if trial.has("partial outputs averaged") else 1)
    y = y + bias.to(dtype) * (ranks() if trial.has("bias added on every rank") else 1)
    dx = dx if trial.has("input gradient not summed") else summed(dx)
    order = -1 if trial.has("gradient shards joined in reverse") else 1
    return {"y": y, "dx": dx, "dw": torch.cat(gathered(dw)[::order])}, reference


@subject(
    "each rank's own maximum",
    "targets offset by one",
    "padded columns counted",
    "ignored tokens counted",
    "smoothing over a shard's vocabulary",
)
def vocabulary_parallel_loss(trial: Trial) -> Result:
    columns, tokens, smoothing = trial.size(8, 256), trial.size(8, 64), 0.1
    vocabulary = ranks() * columns - trial.size(1, 4)
    logits, targets = 2 * torch.randn(tokens, vocabulary), torch.randint(vocabulary, (tokens,))
    targets[: tokens // 8] = IGNORED

    def own_columns(whole: Tensor) -> Tensor:
        return own(F.pad(whole, (0, ranks() * columns - vocabulary)), 1)

    def reference(dtype: torch.dtype) -> dict[str, Tensor]:
        whole = leaf(logits, dtype)
        loss = F.cross_entropy(whole, targets, label_smoothing=smoothing)
        return {"loss": loss, "gradient": own_columns(torch.autograd.grad(loss, whole)[0])}

    words = torch.arange(columns) + dist.get_rank() * columns
    is_real, part = words < vocabulary, own_columns(logits).to(trial.dtype).float()
    masked = part if trial.has("padded columns counted") else part.masked_fill(~is_real, -torch.inf)
    largest = masked.amax(1, keepdim=True)
    if not trial.has("each rank's own maximum"):
        largest = summed(largest, dist.ReduceOp.MAX)
    total = summed((masked - largest).exp().sum(1, keepdim=True))
    spread = columns if trial.has("smoothing over a shard's vocabulary") else vocabulary
    is_target = words + trial.has("targets offset by one") == targets[:, None]
    wanted = is_real * (is_target * (1 - smoothing) + smoothing / spread)
    counts = (targets != IGNORED)[:, None]
    weights = counts / (tokens if trial.has("ignored tokens counted") else counts.sum())
    loss = summed((weights * wanted * (total.log() + largest - part)).sum())
    gradient = weights * ((masked - largest).exp() / total - wanted) * is_real
    return {"loss": loss.to(trial.dtype), "gradient": gradient.to(trial.dtype)}, reference


@subject("a shard's last row is dropped", "other ranks' words read row 0")
def vocabulary_parallel_embedding(trial: Trial) -> Result:
    rows = trial.size(4, 64)
    table, words = 0.02 * torch.randn(ranks() * rows, 16), torch.randperm(ranks() * rows)
    local = words - dist.get_rank() * rows
    is_own = (local >= 0) & (local < rows - trial.has("a shard's last row is dropped"))
    part = own(table).to(trial.dtype)[local * is_own]
    if not trial.has("other ranks' words read row 0"):
        part = part * is_own[:, None]
    return summed(part), lambda dtype: F.embedding(words, table.to(dtype))


@subject("each rank's own statistics", "the mean of the ranks' variances", "unbiased variance")
def synchronised_batch_norm(trial: Trial) -> Result:
    whole = torch.randn(ranks() * trial.size(4, 8), trial.size(4, 32)) + 1
    part = own(whole).to(trial.dtype).float()
    mean = summed(part.mean(0)) / ranks()
    centre = part.mean(0) if trial.has("the mean of the ranks' variances") else mean
    variance = summed((part - centre).square().sum(0))
    variance /= len(whole) - trial.has("unbiased variance")
    if trial.has("each rank's own statistics"):
        variance, mean = torch.var_mean(part, 0, correction=0)
    normed = ((part - mean) / (variance + 1e-5).sqrt()).to(trial.dtype)
    return normed, lambda dtype: own(F.batch_norm(whole.to(dtype), None, None, training=True))


@subject("blocks merged without their weights", "the mask is off by one", "scaled twice")
def ring_attention(trial: Trial) -> Result:
    block, width = trial.size(2, 16), 8 * trial.size(1, 4)
    q, k, v = torch.randn(3, 2, ranks() * block, width)
    queries = own(q, 1).to(trial.dtype)
    keys, values = (gathered(own(each, 1).to(trial.dtype)) for each in (k, v))
    places, outputs, weights = torch.arange(block), [], []
    for source in range(dist.get_rank() + 1):
        scores = queries @ keys[source].mT / width ** (1 if trial.has("scaled twice") else 0.5)
        if source == dist.get_rank():
            is_later = places > places[:, None] + trial.has("the mask is off by one")
            scores = scores.masked_fill(is_later, -torch.inf)
        outputs.append(scores.softmax(-1) @ values[source])
        weights.append(scores.float().logsumexp(-1, keepdim=True))
    shares = (
        torch.stack(weights) * (not trial.has("blocks merged without their weights"))
    ).softmax(0)
    merged = (shares * torch.stack(outputs)).sum(0).to(trial.dtype)

    def reference(dtype: torch.dtype) -> Tensor:
        whole = F.scaled_dot_product_attention(
            q.to(dtype), k.to(dtype), v.to(dtype), is_causal=True
        )
        return own(whole, 1)

    return merged, reference


@subject("the mean of the ranks' means")
def mean_over_tokens(trial: Trial) -> Result:
    losses, lengths = 3 * torch.rand(ranks(), 32) - 1, torch.randperm(30)[: ranks(), None] + 2
    counts = torch.arange(32) < lengths
    part = own(losses).to(trial.dtype)[own(counts)]
    if trial.has("the mean of the ranks' means"):
        mean = summed(part.mean()) / ranks()
    else:
        mean = summed(part.sum()) / counts.sum()
    return mean, lambda dtype: losses.to(dtype)[counts].mean()


@subject("shards taken in another order")
def partial_dtensor(trial: Trial) -> Result:
    a, b = torch.randn(2, trial.size(1, 24), ranks() * trial.size(1, 128))
    mesh = init_device_mesh("cpu", (ranks(),))
    shift = a.shape[1] // ranks() * trial.has("shards taken in another order")
    left = distribute_tensor(a.roll(shift, 1).to(trial.dtype), mesh, [Shard(1)])
    right = distribute_tensor(b.T.contiguous().to(trial.dtype), mesh, [Shard(0)])
    return left @ right, lambda dtype: a.to(dtype) @ b.T.to(dtype)
