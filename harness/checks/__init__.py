"""Drive an engine through a scenario and record a trace. They know no engine by name."""

# What every check's ranks import first. Named here, so that it can begin before torch is imported.
RANK_IMPORTS = "harness.checks.on_rank"
