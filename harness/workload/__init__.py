"""What is trained: a model with its data, its loss and its optimizer. Knows no engine."""

# What the rank that probes a model imports first.
PROBE_IMPORTS = ("harness.workload.probing",)
