"""Build, step, save and load each engine, as its users would."""
