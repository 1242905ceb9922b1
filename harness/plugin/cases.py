"""Turns the matrix into tests, and their verdicts into outcomes."""
