"""One picture of a run: what each rank did, as a stream of events.

log.py       the files that ranks append their events to
records.py   the events of one rank
tensors.py   where the tensors that events refer to are kept
sketch.py    a short stand-in for a large tensor, from which distances can be estimated
samples.py   how a batch's samples are recognised in another run
steps.py     the events of all ranks put together, as checkers are fed them
recording.py a whole run, read from its log
"""
