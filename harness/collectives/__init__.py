"""Move figures and slices of tensors between the ranks, apart from any engine."""
