import torch
import torch.distributed as dist


class _VocabularyParallelCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets):
        columns = torch.arange(logits.shape[1], device=logits.device)
        is_target = columns + dist.get_rank() * len(columns) == targets[:, None]
        largest = logits.amax(1).float()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        shifted = logits.float() - largest[:, None]
        sums = torch.stack([shifted.exp().sum(1), (shifted * is_target).sum(1)])
        dist.all_reduce(sums)
        total, of_target = sums
        slope = (shifted.exp() / total[:, None] - is_target.float()) / len(targets)
        ctx.save_for_backward(slope)
        return (total.log() - of_target).mean().to(logits.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (slope,) = ctx.saved_tensors
        return (gradient * slope).to(gradient.dtype), None


def cross_entropy(logits, targets):
    """`logits` has this rank's columns of the vocabulary. Every rank gets the whole loss."""
    return _VocabularyParallelCrossEntropy.apply(logits, targets)
