"""ColossalAI's HybridParallelPlugin: tensor, pipeline and sequence parallelism, and ZeRO."""

from harness.engines.colossalai_hybrid.engine import ColossalHybrid

__all__ = ["ColossalHybrid"]
