"""Runs tests that were written for another library's launcher on our ranks, unchanged.

Such a launcher has two halves. In pytest's process it starts other processes and waits for them,
and in each of those it joins a process group, calls the test and clears up. We replace the first
half only. The second is still the library's own code, so the test runs as it did before.

`plugin` asks each `Adapter` whether it knows a collected test. If one does, the test is marked
dist, and the adapter patches its launcher to call `adapter.run_on_ranks`.
"""
