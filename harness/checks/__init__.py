"""Drive an engine through a scenario and record a trace. They know no engine by name."""
