"""GPT-2 from transformers."""

import torch
from torch import nn

from components_to_test.batches import (
    SEQUENCE_LENGTH,
    NextTokens,
    train_and_test_loaders,
)
from components_to_test.hugging_face import (
    FEED_FORWARD_SIZE,
    HEADS,
    HIDDEN_SIZE,
    VOCABULARY,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Components, non_distributed_component_funcs


@non_distributed_component_funcs.register(name="gpt2")
def components(configure: Configure = as_it_is) -> Components:
    """Tied weights: an embedding and head that come untied, or get only one of two gradients."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = configure(
        GPT2Config(
            vocab_size=VOCABULARY,
            n_positions=SEQUENCE_LENGTH,
            n_embd=HIDDEN_SIZE,
            n_inner=FEED_FORWARD_SIZE,
            n_layer=2,
            n_head=HEADS,
            # One fused operation; the default spells the same formula out and rounds at each step.
            activation_function="gelu_pytorch_tanh",
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            summary_first_dropout=0.0,
            bos_token_id=None,
            eos_token_id=None,
            use_cache=False,
            attn_implementation="eager",
        )
    )

    def build(checkpoint: bool = False) -> nn.Module:
        return build_for_training(GPT2LMHeadModel, config, checkpoint=checkpoint)

    train, test = train_and_test_loaders(NextTokens(config.vocab_size))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
