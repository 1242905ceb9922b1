"""The map from the names and slices of a GPTModel to those of the same network in transformers.

It follows from the architecture alone. Megatron's own notes on its shards are under test.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from harness.engines.reader import joined
from harness.judge.slices import Region, Slice, plain

_LAYER, _EXPERT = "decoder.layers.{layer}.", "mlp.experts.local_experts.{expert}."
_H, _LAYERS = "transformer.h.{layer}.", "model.layers.{layer}."
_MOE = _LAYERS + "block_sparse_moe."
_LLAMA = {
    "embedding.word_embeddings": ["model.embed_tokens"],
    _LAYER + "input_layernorm": [_LAYERS + "input_layernorm"],
    _LAYER + "self_attention.linear_qkv": [_LAYERS + f"self_attn.{x}_proj" for x in "qkv"],
    _LAYER + "self_attention.linear_proj": [_LAYERS + "self_attn.o_proj"],
    _LAYER + "pre_mlp_layernorm": [_LAYERS + "post_attention_layernorm"],
    _LAYER + "mlp.linear_fc1": [_LAYERS + "mlp.gate_proj", _LAYERS + "mlp.up_proj"],
    _LAYER + "mlp.linear_fc2": [_LAYERS + "mlp.down_proj"],
    "decoder.final_layernorm": ["model.norm"],
    "output_layer": ["lm_head"],
}
# By family, and by Megatron's module: the plain modules that it fuses.
MODULES = {
    "gpt2": {
        "embedding.word_embeddings": ["transformer.wte"],
        "embedding.position_embeddings": ["transformer.wpe"],
        _LAYER + "input_layernorm": [_H + "ln_1"],
        _LAYER + "self_attention.linear_qkv": [_H + "attn.c_attn"],
        _LAYER + "self_attention.linear_proj": [_H + "attn.c_proj"],
        _LAYER + "pre_mlp_layernorm": [_H + "ln_2"],
        _LAYER + "mlp.linear_fc1": [_H + "mlp.c_fc"],
        _LAYER + "mlp.linear_fc2": [_H + "mlp.c_proj"],
        "decoder.final_layernorm": ["transformer.ln_f"],
        "output_layer": ["lm_head"],
    },
    "llama": _LLAMA,
    "mixtral": {
        **_LLAMA,
        _LAYER + "mlp.router": [_MOE + "gate"],
        _LAYER + _EXPERT + "linear_fc1": [_MOE + "experts.{expert}." + w for w in ("w1", "w3")],
        _LAYER + _EXPERT + "linear_fc2": [_MOE + "experts.{expert}.w2"],
    },
}
_ROTARY = "model.rotary_emb"
ROTARY_BUFFER = f"{_ROTARY}.inv_freq"


def plain_rotary(network: Any) -> dict[str, Any]:
    """By its plain path, the only module that has a buffer of the plain model's."""
    rotary = getattr(network, "rotary_pos_emb", None)
    return {} if rotary is None else {_ROTARY: rotary}


class Piece(NamedTuple):
    """Where a plain parameter lies in one of Megatron's, which may fuse, transpose or pad it."""

    name: str  # in the plain model
    region: Region  # in the order in which Megatron holds it
    runs: tuple[range, ...]  # of Megatron's flattened tensor, in rising order

    def within(self, start: int, length: int) -> tuple[Region, list[range]]:
        """What a run of Megatron's tensor has of this piece, and where in that run."""
        before = sum(len(run[: max(start - run.start, 0)]) for run in self.runs)
        runs = [range(max(r.start - start, 0), min(r.stop - start, length)) for r in self.runs]
        return self.region.part(before, sum(map(len, runs))), [run for run in runs if run]

    def cut(self, tensor: Tensor, start: int = 0) -> Slice:
        """`tensor` holds the elements of Megatron's from `start` on."""
        flat = plain(tensor).reshape(-1)
        region, runs = self.within(start, len(flat))
        return Slice(region, joined(flat, runs))

    def fill(self, tensor: Tensor, whole: Tensor) -> None:
        parts = self.region.of(whole).split([len(run) for run in self.runs])
        for run, part in zip(self.runs, parts, strict=True):
            tensor.view(-1)[run.start : run.stop] = part


class Share(NamedTuple):
    """One rank's of a group."""

    rank: int
    ranks: int

    def of(self, count: int) -> range:
        each = count // self.ranks
        return range(self.rank * each, (self.rank + 1) * each)


class NameMap(NamedTuple):
    family: str
    shapes: Mapping[str, Sequence[int]]  # of the plain model's parameters, under every name
    tp: Share
    expert_tp: Share
    ep: Share

    def pieces(self, network: Any, name: str) -> list[Piece]:
        """Of a parameter of this rank's `GPTModel`."""
        path, _, attribute = name.rpartition(".")
        names = [f"{module}.{attribute}" for module in self._plain_modules(network, path)]
        kind, share = path.rpartition(".")[2], self.expert_tp if "experts" in path else self.tp
        if kind == "linear_qkv":
            return self._by_rows(self._attention_rows(names, network.config), turned=True)
        if kind == "linear_fc1":
            return self._by_rows([(n, share.of(self._rows(n, True))) for n in names], turned=True)
        (plain,) = names
        if kind in ("word_embeddings", "output_layer"):
            padded = share.of(network.vocab_size)
            words = range(self._rows(plain, False))[padded.start : padded.stop]
            return self._by_rows([(plain, words)], turned=False)
        shape = self.shapes[plain]
        region = Region.whole(shape)
        if kind in ("linear_proj", "linear_fc2") and attribute == "weight":
            inputs = 0 if self.family == "gpt2" else 1
            region = self._region(plain, inputs, [share.of(shape[inputs])], turned=True)
        return [Piece(plain, region, (range(region.size),))]

    def _plain_modules(self, network: Any, path: str) -> list[str]:
        """Megatron counts layers and experts from 0 on each rank."""
        numbers = {}
        if found := re.search(r"layers\.(\d+)", path):
            numbers["layer"] = network.decoder.layers[int(found[1])].layer_number - 1
            path = path.replace(found[0], "layers.{layer}")
        if found := re.search(r"experts\.(\d+)", path):
            numbers["expert"] = self.ep.of(network.config.num_moe_experts)[int(found[1])]
            path = path.replace(found[0], "experts.{expert}")
        return [module.format(**numbers) for module in MODULES[self.family][path]]

    def _attention_rows(self, names: Sequence[str], config: Any) -> list[tuple[str, range]]:
        """Each group of heads has its queries, its key and its value side by side."""
        groups, head = config.num_query_groups, config.kv_channels
        widths = config.num_attention_heads // groups * head, head, head
        if len(names) == 1:  # all queries, then all keys, then all values
            names, starts = [*names] * 3, [at * groups * head for at in range(3)]
        else:
            starts = [0, 0, 0]
        return [
            (name, range(start + group * width, start + (group + 1) * width))
            for group in self.tp.of(groups)
            for name, start, width in zip(names, starts, widths, strict=True)
        ]

    def _by_rows(self, rows: Sequence[tuple[str, range]], turned: bool) -> list[Piece]:
        """Megatron's tensor has these rows of plain ones, in this order."""
        runs: dict[str, list[range]] = {}
        at = 0
        for name, own in rows:
            size = len(own) * math.prod(self.shapes[name]) // self._rows(name, turned)
            runs.setdefault(name, []).append(range(at, at + size))
            at += size
        pieces = []
        for name, own_runs in runs.items():
            kept = [own for other, own in rows if other == name]
            dimension = int(self._is_transposed(name, turned))
            pieces.append(Piece(name, self._region(name, dimension, kept, turned), (*own_runs,)))
        return pieces

    def _is_transposed(self, name: str, turned: bool) -> bool:
        """GPT-2's linear layers keep their weights by input and output."""
        return turned and self.family == "gpt2" and len(self.shapes[name]) == 2

    def _rows(self, name: str, turned: bool) -> int:
        return self.shapes[name][self._is_transposed(name, turned)]

    def _region(self, name: str, dimension: int, kept: Sequence[range], turned: bool) -> Region:
        shape = tuple(self.shapes[name])
        size = math.prod(shape) // shape[dimension] * sum(map(len, kept))
        cuts = ((dimension, tuple(kept)),)
        return Region(shape, range(size), cuts, self._is_transposed(name, turned))
