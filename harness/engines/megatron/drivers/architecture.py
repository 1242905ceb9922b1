"""The settings under which Megatron's `GPTModel` is a given model of transformers."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.nn import functional

from harness.judge.verdict import CannotJudge

_GELU_TANH = functools.partial(functional.gelu, approximate="tanh")
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), _GELU_TANH),
    **{name: getattr(functional, name) for name in ("gelu", "relu", "silu")},
}
# The keys of a config that are not mapped, each with the value at which it has no effect.
_UNMAPPED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "attention_bias": False,
    "mlp_bias": False,
    "output_router_logits": False,
    "router_jitter_noise": 0,
    "pad_token_id": None,
}


class Architecture(NamedTuple):
    config: dict[str, Any]  # for TransformerConfig
    network: dict[str, Any]  # for GPTModel


def architecture_of(family: str, plain: Any) -> Architecture:
    """From the model's config. Raises `CannotJudge` where the two networks would differ."""
    for key, value in _UNMAPPED.items():
        # Only Llama's embedding keeps the padding token from learning.
        if getattr(plain, key, value) != value and (family, key) != ("gpt2", "pad_token_id"):
            raise _unmapped(key, getattr(plain, key))
    config = {
        "num_layers": plain.num_hidden_layers,
        "hidden_size": plain.hidden_size,
        "num_attention_heads": plain.num_attention_heads,
    }
    network = {
        "vocab_size": plain.vocab_size,
        "max_sequence_length": plain.max_position_embeddings,
        "share_embeddings_and_output_weights": plain.tie_word_embeddings,
    }
    if family == "gpt2":
        config["ffn_hidden_size"] = plain.n_inner or 4 * plain.hidden_size
        config["activation_func"] = _activation(plain.activation_function)
        config["layernorm_epsilon"] = plain.layer_norm_epsilon
        return Architecture(config, network)
    config |= {
        "num_query_groups": plain.num_key_value_heads,
        "kv_channels": getattr(plain, "head_dim", None),
        "ffn_hidden_size": plain.intermediate_size,
        "activation_func": _activation(plain.hidden_act),
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "normalization": "RMSNorm",
        "layernorm_epsilon": plain.rms_norm_eps,
    }
    if window := getattr(plain, "sliding_window", None):
        config["window_size"] = window - 1, 0  # the tokens before and after the present one
    if family == "mixtral":
        config["num_moe_experts"] = plain.num_local_experts
        config["moe_router_topk"] = plain.num_experts_per_tok
        config["moe_router_load_balancing_type"] = "none"
    return Architecture(config, network | _rotary(plain))


def _rotary(plain: Any) -> dict[str, Any]:
    given: Mapping[str, Any] = getattr(plain, "rope_parameters", None) or {
        **(getattr(plain, "rope_scaling", None) or {}),
        "rope_theta": plain.rope_theta,
    }
    if (kind := given.get("rope_type", given.get("type", "default"))) != "default":
        raise _unmapped("rope_type", kind)
    return {"position_embedding_type": "rope", "rotary_base": given["rope_theta"]}


def _activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise _unmapped("activation", name)
    return _ACTIVATIONS[name]


def _unmapped(key: str, value: Any) -> CannotJudge:
    return CannotJudge(f"Megatron's network is not mapped to a model whose {key} is {value!r}")
