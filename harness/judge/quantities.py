"""The names under which a divergence can be reported, and so be known to a ledger."""

_PARTS = ("working weights", "masters", "moments", "step", "buffers", "loss scale", "scheduler")
QUANTITIES = (
    "gradient", "gradient norm", "update", "first moment", "second moment", "loss",
    "race", "cast buffers", *_PARTS,
    "replicas", "frozen parameter", "unused parameter", "micro-batches",
    "initial weights", "initial buffers", "names and shapes", "dtype", "buffer dtype",
    "overflow", "skipped step", "exp_avg", "exp_avg_sq", "momentum_buffer",
    *(f"{kind} dropout" for kind in ("recomputed", "repeated", "replicated", "split", "resumed")),
    "data-parallel dropout", "dropout rates",
    "weights", "optimizer state", "samples", "learning rate", "hyperparameters",
    *(f"saved {part}" for part in ("names", "weights", "buffers", "step", "moments")),
    *(f"{label} {part}" for label in ("undisturbed", "resumed") for part in ("loss", *_PARTS)),
    *(f"restored {part}" for part in _PARTS),
    *(f"transferred {part}" for part in ("frozen weights", *_PARTS[1:])),
)  # fmt: skip
SITUATIONS = (
    "start", "training", "evaluating", "after evaluating", "scale grows",
    "overflow", "after overflow", "saving", "loading", "resuming", "after the transfer",
)  # fmt: skip
