"""Helpers for hand-written dist tests, named as in ``colossalai.testing``.

Import them from ``harness``.
"""
