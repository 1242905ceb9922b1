import torch
import torch.distributed as dist


class Zero1:
    """Each rank steps one even part of all the weights, in fp32."""

    def __init__(self, parameters, optimizer_class, **settings):
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.ranks = dist.get_world_size()
        self.shard = self._own_part(self._flat(self.parameters)).clone().requires_grad_()
        self.inner = optimizer_class([self.shard], **settings)

    def _flat(self, tensors):
        flat = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
        return torch.nn.functional.pad(flat, (0, -len(flat) % self.ranks))

    def _own_part(self, flat):
        return flat.chunk(self.ranks)[dist.get_rank()]

    @torch.no_grad()
    def step(self):
        gradient = self._flat(
            torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters
        )
        dist.all_reduce(gradient)
        self.shard.grad = self._own_part(gradient) / self.ranks
        self.inner.step()
        parts = [torch.empty_like(self.shard) for _ in range(self.ranks)]
        dist.all_gather(parts, self.shard)
        sizes = [parameter.numel() for parameter in self.parameters]
        weights = torch.cat(parts)[: sum(sizes)].split(sizes)
        for parameter, weight in zip(self.parameters, weights, strict=True):
            parameter.copy_(weight.view_as(parameter))

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None
