"""Tensors in, figures out; figures in, verdict out. No processes and no engines."""
