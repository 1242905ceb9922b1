"""The arithmetic that the flash, efficient and cuDNN attention kernels share.

All tensors are (batch, heads, tokens, size), and the keys may have fewer heads than the queries.
As in those kernels, the backward pass rebuilds the probabilities from the log-sum-exp that it is
given. Ring attention depends on that: it passes each block the log-sum-exp of all blocks.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SIXTEEN_BITS = (torch.float16, torch.bfloat16)

_aten = torch.ops.aten


@dataclass(frozen=True)
class Attention:
    scale: float | None = None
    bias: Tensor | None = None
    #: How many keys before and after its own a query sees. `None` means all, and causal is 0 after.
    keys_before: int | None = None
    keys_after: int | None = None
    #: With more keys than queries, whether the last query's key is the last, as in decoding.
    ends_are_aligned: bool = False
    dropout: float = 0.0
    seed: int = 0

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, in fp32. Both are 0 for a query that sees no key."""
        query, key, value = _widened(query, key, value)
        if self._suits_cpu_kernel(query, key, value):
            return _aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, **self._settings_of_cpu_kernel(query, key)
            )
        scores = self._scores(query, key)
        log_sum_exp = scores.logsumexp(-1)
        log_sum_exp.masked_fill_(log_sum_exp.isneginf(), 0)
        probabilities = scores.sub_(log_sum_exp[..., None]).exp_()
        return probabilities.mul_(self._dropout_factors(scores)) @ value, log_sum_exp

    def backward(
        self,
        grad_out: Tensor,
        inputs: tuple[Tensor, Tensor, Tensor],
        out: Tensor,
        log_sum_exp: Tensor,
        bias_needs_grad: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of the query, key, value and, if asked for, the scores, in fp32."""
        query, key, value = _widened(*inputs)
        grad_out, out = grad_out.float().contiguous(), out.float().contiguous()
        log_sum_exp = log_sum_exp.float().contiguous()
        grad_scores = None
        if self._suits_cpu_kernel(query, key, value) and not bias_needs_grad:
            settings = self._settings_of_cpu_kernel(query, key)
            grad_query, grad_key, grad_value = (
                _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    grad_out, query, key, value, out, log_sum_exp, **settings
                )
            )
        else:
            probabilities = self._scores(query, key).sub_(log_sum_exp[..., None]).exp_()
            factors = self._dropout_factors(probabilities)
            grad_value = (probabilities * factors).mT @ grad_out
            grad_scores = (grad_out @ value.mT).mul_(factors)
            grad_scores.sub_((grad_out * out).sum(-1, keepdim=True)).mul_(probabilities)
            grad_query = grad_scores @ key * self._scale_for(query)
            grad_key = grad_scores.mT @ query * self._scale_for(query)
        key_heads = inputs[1].size(1)
        grad_key = grad_key.unflatten(1, (key_heads, -1)).sum(2)
        grad_value = grad_value.unflatten(1, (key_heads, -1)).sum(2)
        return grad_query, grad_key, grad_value, grad_scores

    def sees_no_key(self, queries: int, keys: int) -> Tensor:
        """For each query, going by the window alone."""
        if keys and self._is_dense_or_plainly_causal(queries, keys):
            return torch.zeros(queries, dtype=torch.bool)
        return ~self._window(queries, keys).any(-1)

    def _scale_for(self, query: Tensor) -> float:
        return query.size(-1) ** -0.5 if self.scale is None else self.scale

    def _window(self, queries: int, keys: int) -> Tensor:
        diagonal = keys - queries if self.ends_are_aligned else 0
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if self.keys_after is not None:
            seen.tril_(diagonal + self.keys_after)
        if self.keys_before is not None:
            seen.triu_(diagonal - self.keys_before)
        return seen

    def _added_to_scores(self, queries: int, keys: int) -> Tensor:
        bias = torch.zeros(()) if self.bias is None else self.bias.float()
        return torch.where(self._window(queries, keys), bias, -math.inf).float()

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = (query @ key.mT).mul_(self._scale_for(query))
        return scores.add_(self._added_to_scores(query.size(2), key.size(2)))

    def _dropout_factors(self, scores: Tensor) -> Tensor | float:
        """The seed gives the backward pass the same ones."""
        if not self.dropout:
            return 1.0
        generator = torch.Generator().manual_seed(self.seed)
        kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
        return kept if self.dropout == 1 else kept.div_(1 - self.dropout)

    def _suits_cpu_kernel(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """That kernel is faster, and never holds all the scores."""
        has_elements = query.numel() > 0 and key.numel() > 0
        return has_elements and not self.dropout and query.size(-1) == value.size(-1)

    def _is_dense_or_plainly_causal(self, queries: int, keys: int) -> bool:
        starts_are_aligned = queries == keys or not self.ends_are_aligned
        is_causal = self.keys_after == 0 and starts_are_aligned
        return self.keys_before is None and (self.keys_after is None or is_causal)

    def _settings_of_cpu_kernel(self, query: Tensor, key: Tensor) -> dict[str, object]:
        queries, keys = query.size(2), key.size(2)
        settings: dict[str, object] = {"dropout_p": 0.0, "scale": self.scale}
        if self.bias is None and self._is_dense_or_plainly_causal(queries, keys):
            return settings | {"is_causal": self.keys_after == 0}
        mask = self._added_to_scores(queries, keys).contiguous()
        return settings | {"is_causal": False, "attn_mask": mask.expand(*query.shape[:3], keys)}


def _widened(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In fp32, and with a key and a value for each of the query's heads."""
    repeats = query.size(1) // key.size(1)
    return (
        query.float().contiguous(),
        key.float().repeat_interleave(repeats, dim=1).contiguous(),
        value.float().repeat_interleave(repeats, dim=1).contiguous(),
    )
