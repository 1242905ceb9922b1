"""DeepSpeed: ZeRO stages 0 to 3, and the pipeline engine."""
