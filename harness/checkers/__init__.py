"""Checkers are fed the events of a run, and say what is wrong with it. One file holds one.

base.py         what a checker is, what it can ask for, and what it gives back
registry.py     the list of all checkers
feeding.py      how a driver runs them, and makes a verdict of their results
"""
