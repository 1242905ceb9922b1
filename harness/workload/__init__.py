"""What is trained: a model with its data, its loss and its optimizer. Knows no engine."""

# What the rank that probes a model imports first.
PROBE_IMPORTS = ("harness.workload.probing",)
# Most of the time of importing any model of transformers goes to this module.
TRANSFORMERS = "transformers.modeling_utils"
