"""Chooses the cases of each tier, and records why each one was chosen.

Start at `tiers.py`. It draws on three sources: covering arrays over an engine's options
(`arrays.py`), cases that change one setting at a time (`isolated.py`), and cases for known bugs
(`regressions.py`). `space.py`, `covering.py` and `cheapening.py` are the search behind the arrays,
and know nothing of engines. Nothing here runs a case.
"""
