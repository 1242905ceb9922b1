"""Stored verdicts, and what changed between two sets of them. Imports no torch."""
