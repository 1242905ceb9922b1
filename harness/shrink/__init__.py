"""The smallest check that still fails in the same way, and a standalone script for it."""
