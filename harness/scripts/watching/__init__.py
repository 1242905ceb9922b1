"""Runs inside the processes of a user's command, and records their optimizer steps."""
