"""Megatron-Core: its DDP, distributed optimizer and FSDP, and its model parallelism."""
