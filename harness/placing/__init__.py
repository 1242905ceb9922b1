"""Finds where a command's tensors lie in the baseline's, if no library says so.

Under hand-written parallelism each rank reports its own tensors under its own names, so one name
may stand for replicas, for shards of one matrix, or for different layers. Everything here works on
finished recordings, and its aim is two recordings with the same names, which the checkers can read.

    held.py         lists each rank's tensors, and tells whether a run needs any of this
    pieces.py       says which elements of one tensor are which elements of another
    by_values.py    finds pieces by the initial weights
    by_names.py     guesses them from names and shapes, where the weights differ or are constant
    by_function.py  takes them from the user's `--layout` function
    search.py       puts these together to cover all tensors, the likeliest way first
    placement.py    holds one such way, and names the shards after the baseline's tensors
    alone.py        tells replicas from shards without a baseline
    groups.py       infers which ranks are tensor-, pipeline- and expert-parallel
    renaming.py     gives each distinct tensor of a recording a name of its own
    translating.py  cuts a baseline's recording into the command's tensors
    confirming.py   tests a guess by the gradients and the losses
"""
