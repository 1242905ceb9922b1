"""Derives a baseline from the command, when the user has written none.

    starts.py        how the command's ranks were started, and a line that starts one of them alone
    settings.py      reads and changes a script's flags, and the config files that they name
    parallelism.py   which of those ask for ranks, sharding or accumulation
    one_process.py   tries lines until one process reads the command's whole batch
    shares.py        what one process computes on each rank's own samples
    review.py        where one process differs: whether that is a fault, or plain data parallelism
    intended.py      takes back findings on a learning rate or a length that follows the ranks
    epochs.py        an epoch's remainder, which one process splits otherwise, and its order
    choosing.py      the way in, for the judge

Names only suggest what to try. A line counts once its run has read what the command read.
What flags cannot do is done inside the baseline's process, by `harness.startup.helps`.
"""
