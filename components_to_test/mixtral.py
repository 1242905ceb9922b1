"""Mixtral from transformers, with weights under which rounding cannot change a route."""

import itertools
from typing import Any

import torch
from torch import nn

from components_to_test.batches import NextTokens, train_and_test_loaders
from components_to_test.hugging_face import (
    DECODER,
    Configure,
    as_it_is,
    build_for_training,
    logits_cross_entropy,
)
from components_to_test.registry import Components, non_distributed_component_funcs

EXPERTS = 4
# The grouped products of transformers 5 need rows of a multiple of 16 bytes.
EXPERT_SIZE = 8
# Shardformer splits Mixtral's head without padding it, and refuses an odd size.
EVEN_VOCABULARY = 38
MARK = 12.0
AVERSION = 4.0


@torch.no_grad()
def keep_routes_apart(model: Any) -> None:
    """Each word's embedding marks the experts that it shuns, and every router reads the marks.

    The chosen experts' scores stay near zero and close to each other, so the routers do learn.
    """
    experts, chosen = model.config.num_local_experts, model.config.num_experts_per_tok
    shunned = itertools.cycle(itertools.combinations(range(experts), experts - chosen))
    embeddings = model.get_input_embeddings().weight
    embeddings[:, experts:] *= 24  # or the marks would make all words look alike
    for embedding, marked in zip(embeddings, shunned, strict=False):
        embedding[list(marked)] += MARK
    for name, parameter in model.named_parameters():
        if name.endswith(".gate.weight"):
            parameter.diagonal().sub_(AVERSION)


@non_distributed_component_funcs.register(name="mixtral")
def components(configure: Configure = as_it_is) -> Components:
    """Each token takes two of four experts: tokens or gradients sent to the wrong one."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = configure(
        MixtralConfig(
            **DECODER | {"intermediate_size": EXPERT_SIZE, "vocab_size": EVEN_VOCABULARY},
            num_local_experts=EXPERTS,
            num_experts_per_tok=2,
            experts_implementation="eager",  # the grouped ones have no float64, for the truth
        )
    )

    def build(checkpoint: bool = False) -> nn.Module:
        model = build_for_training(MixtralForCausalLM, config, checkpoint=checkpoint)
        keep_routes_apart(model)
        return model

    train, test = train_and_test_loaders(NextTokens(config.vocab_size))
    return build, train, test, torch.optim.AdamW, logits_cross_entropy
