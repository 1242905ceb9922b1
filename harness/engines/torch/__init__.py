"""torch's own engines: DDP, ZeroRedundancyOptimizer, FSDP and FSDP2."""
