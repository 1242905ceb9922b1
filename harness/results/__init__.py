"""Stored verdicts, and what is made of them: a diff and a page. Imports no torch."""
