"""What a step should compute: the float64 truth, DDP's noise, and the free-running DDP."""
