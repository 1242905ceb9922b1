"""Runs inside each Python of a user's command, and turns what it does into events.

It calls no collective and draws no random number. Calls go down this list, and never up:

    start.py        is imported straight after torch, and begins the run
    hooks.py        patches torch, so that the watcher hears of passes, steps and clipping
    watcher.py      tells which calls of modules are forward passes
    steps.py        tells where a step begins and ends, through closures, scalers and engines
    recorder.py     numbers the steps, appends their events to the log, and stops after the last
    reading.py      reads one optimizer's step, and replay.py repeats it with torch's own
    forcing.py      in a baseline, puts the command's weights in before each step

The other files each find out one thing for these, or keep the command from uploading.
"""
