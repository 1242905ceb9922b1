"""Apex's compiled modules, in torch's ops. `harness.emulated.apex` serves them under their names.

Each is a dictionary of functions here, which take the arguments of Apex's bindings and refuse what
those refuse.
"""
