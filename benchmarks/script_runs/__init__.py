"""Measures `shardcheck compare`: `python -m benchmarks.script_runs`."""
