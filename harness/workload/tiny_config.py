"""Shrinks a transformers config, keeping all that is not a size."""

from collections.abc import Mapping
from typing import Any

HIDDEN, HEADS, LAYERS, VOCABULARY, POSITIONS = 32, 4, 2, 101, 64

_NAMES_BY_LIMIT = {
    HIDDEN: """hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim
        projection_dim classifier_proj_size output_hidden_size cross_attention_hidden_size
        pooler_hidden_size mm_hidden_size projection_size attention_hidden_size""",
    HIDDEN // HEADS: """head_dim d_kv d_head attention_head_dim v_head_dim qk_rope_head_dim
        qk_nope_head_dim""",
    44: """intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim d_inner
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size conv_channels""",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers num_experts_per_tok n_group n_groups""",
    1: "topk_group first_k_dense_replace",  # or both layers would be without experts
    4: """num_experts num_local_experts n_routed_experts rotary_dim num_conv_pos_embedding_groups
        chunk_size""",
    16: "q_lora_rank kv_lora_rank num_conv_pos_embeddings",
    VOCABULARY: "vocab_size decoder_vocab_size",
    POSITIONS: """max_position_embeddings n_positions n_ctx max_source_positions
        max_target_positions""",
}
_LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names.split()}
_HEAD_COUNTS = (
    "num_attention_heads", "n_head", "n_heads", "num_heads",
    "encoder_attention_heads", "decoder_attention_heads",
)  # fmt: skip
_KEY_VALUE_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads")
# Lists with a number for each stage of a convolutional model.
_STAGE_LIMITS = {
    **{"hidden_sizes": HIDDEN, "conv_dim": HIDDEN, "depths": 1},
    **dict.fromkeys(("num_heads", "num_attention_heads"), 2),
}
BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")
# A config works these out again from its sizes, if they are left out.
_DERIVED = ("qk_head_dim", "attention_layers", "stage_names", "out_features", "out_indices")
PATCHES_A_SIDE = 2


def shrunk(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` is a config's `to_dict()`."""
    tiny = {name: _shrunk_value(name, value, config) for name, value in config.items()}
    if "depths" not in config:  # else its stages stay as many
        tiny = {name: value for name, value in tiny.items() if name not in _DERIVED}
    if config.get("attention_types"):  # patterns of layers, each with its count
        kinds = [kind for pattern, _ in config["attention_types"] for kind in pattern]
        tiny["attention_types"] = [[[kinds[0], kinds[-1]][: tiny["num_layers"]], 1]]
    if {"expand", "num_heads", "head_dim"} <= config.keys():  # the heads share a widened state
        tiny["head_dim"] = tiny["expand"] * tiny["hidden_size"] // tiny["num_heads"]
    if "depths" in config:  # each stage halves the image, and doubles the width
        tiny |= {"embed_dim": HIDDEN // HEADS} if "embed_dim" in config else {}
    elif isinstance(config.get("image_size"), int) and isinstance(config.get("patch_size"), int):
        tiny["image_size"] = PATCHES_A_SIDE * config["patch_size"]
    return tiny


def _shrunk_value(name: str, value: Any, config: Mapping[str, Any]) -> Any:
    if isinstance(value, Mapping) and ("model_type" in value or name.endswith("_config")):
        return shrunk(value)
    if isinstance(value, list):
        if name in _STAGE_LIMITS:
            return [min(size, _STAGE_LIMITS[name]) for size in value]
        if name in BY_LAYER:
            return [value[0], value[-1]][: len(value)]
        if name.endswith(("_token_id", "_tokens")):
            return [_shrunk_value("_token_id", token, config) for token in value]
    if not isinstance(value, int) or isinstance(value, bool):
        return value
    if name.endswith(("_token_id", "_token_index")):
        return value if value < VOCABULARY else VOCABULARY - 1
    widths = [config[key] for key in _NAMES_BY_LIMIT[HIDDEN].split() if config.get(key)]
    if name in (*_HEAD_COUNTS, *_KEY_VALUE_HEAD_COUNTS) and widths and widths[0] < HIDDEN:
        return value  # its width stays too, and four heads may not divide that
    if name in _HEAD_COUNTS:
        return HEADS
    if name in _KEY_VALUE_HEAD_COUNTS:  # grouped and multi-query attention stay what they are
        heads = next((config[count] for count in _HEAD_COUNTS if count in config), value)
        return HEADS if value == heads else min(value, HEADS // 2)
    return min(value, _LIMITS.get(name, value))
