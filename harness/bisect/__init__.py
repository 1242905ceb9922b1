"""Finds the first release or commit in which a case goes wrong. Imports no torch."""
