"""What a model is like, found by running it. Adapters refuse by trait, never by model name."""

from dataclasses import dataclass

# From here on, the checks spend time to save memory.
HEAVY_ELEMENTS = 2**24
# The references keep such state right only while they make just the passes that the engine does.
REMEMBERS = (
    "keeps state from pass to pass outside its parameters and buffers. That is judged only in "
    "the numerics check, with data parallelism alone, a float64 truth and no recomputing. "
    "Keep the state in a buffer, with register_buffer."
)


@dataclass(frozen=True)
class ModelTraits:
    class_name: str  # with its module: "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel"
    elements: int
    blocks: int  # the length of an nn.Sequential, which a pipeline can cut; else 0
    frozen: bool  # some parameter needs no gradient
    tied: bool  # some parameter has two names
    scalar: bool  # some parameter has no dimensions
    unused: bool  # some trainable parameter gets no gradient from some batch
    routed: bool  # which parameters get a gradient depends on the batch
    reused: bool  # some module with parameters of its own is called twice in a pass
    running_stats: bool  # a forward pass changes some buffer, as batch norm does
    can_recompute: bool  # it trains when built with `checkpoint=True`
    repeatable: bool  # two runs from one seed give the same losses and gradients
    alternating: bool = False  # which parameters get a gradient changes from pass to pass
    reentrant: bool = False  # it recomputes with use_reentrant=True
    recomputing_shows: bool = False  # in its parameters' names, or in its buffers
    evaluates: bool = True  # in evaluation mode it gives a loss, and changes no state
    float64: bool = True  # it trains with its weights and inputs in float64
    draws: bool = False  # it draws random numbers as it trains, if to no effect that was seen
    rewrites: tuple[str, ...] = ()  # the parameters that its forward pass changes
    remembers: bool = False  # it keeps state outside its parameters and buffers
    uniform: bool = False  # every batch gives it the same gradient
    mixed_dtypes: bool = False  # some frozen parameter is in 16 bits
    float_buffers: bool = False  # some buffer holds floating-point numbers
    compiled: str = "off"  # what its builder puts torch.compile around
    largest: int = 0  # the elements of its largest parameter
    activation_bytes: int = 0  # what a forward pass in fp32 keeps for the backward pass
    fused_scores: int = 0  # the attention scores that it would hold besides, without fused kernels
    attention: str = ""  # as transformers names it, such as "eager" or "sdpa"; else empty
    own_loss: bool = False  # it has no criterion, and returns its loss
    places_tokens: bool = False  # its batches mask some tokens, or give their positions
    own_optimizer: str = "adamw"  # as a case names it
    foreign_optimizer: str = ""  # the name of its own, if that is no plain Adam, AdamW or SGD
    optimizer_fault: str = ""  # why its own cannot train it in plain torch

    @property
    def heavy(self) -> bool:
        return self.elements > HEAVY_ELEMENTS

    @property
    def varies(self) -> bool:
        """Not every pass uses the same parameters."""
        return self.routed or self.alternating
