"""What a Python runs as it starts, with this folder on its PYTHONPATH."""
