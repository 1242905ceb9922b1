"""torch's `fully_shard`: alone, replicated (HSDP), with tensor parallelism and in a pipeline."""

from harness.engines.fsdp2.engine import FSDP2

__all__ = ["FSDP2"]
