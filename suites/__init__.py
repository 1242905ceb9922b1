"""The dist tests.

PYTEST_DONT_REWRITE, or pytest warns that `shardcheck run` has imported this already.
"""
