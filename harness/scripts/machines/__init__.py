"""One comparison on several machines, which share a folder and nothing else. It needs no torch.

Either each node runs its own `shardcheck compare`, and these agents meet in TMPDIR. The first then
leads: it decides what runs, judges, and tells the others the verdict. Or there is one agent, whose
command is an `srun`, and the first task on each other machine stands in for an agent there. In both
cases each machine has its own sandbox and ends its own processes, and all ranks write one log.

The folder may be on NFS. So each file has one writer and is replaced whole, nothing is locked, and
no clocks are compared: a node is alive while its file keeps changing, and a stale file never does.

    pulse.py     such a file, for its writer and for its readers
    lines.py     what a shell line and Slurm's variables say of the nodes
    meeting.py   how agents find each other, and end with the same outcome
    parts.py     one node's part in one run, and the leader's view of all those parts
"""
