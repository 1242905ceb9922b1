"""Drive an engine through a scenario and record a trace. They know no engine by name."""

from harness.workload import PROBE_IMPORTS

# What every check's ranks import first. Named here, so that it can begin before torch is imported.
RANK_IMPORTS = (*PROBE_IMPORTS, "harness.checks.on_rank")
