"""ColossalAI's HybridParallelPlugin: tensor, pipeline and sequence parallelism, with ZeRO or not."""

from harness.engines.colossalai_hybrid.engine import ColossalHybrid

__all__ = ["ColossalHybrid"]
