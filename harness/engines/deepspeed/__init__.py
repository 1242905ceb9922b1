"""DeepSpeed: ZeRO stages 0 to 3, and the pipeline engine."""

from harness.engines.deepspeed.adapter import DeepSpeed

__all__ = ["DeepSpeed"]
