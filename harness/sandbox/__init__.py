"""Runs a command so that it sees its own writes, and the real files stay as they were.

A container on a cluster has neither root nor user namespaces, so there is no overlay to mount.
Instead a seccomp filter stops each system call that names a file, whichever language made it, and
a tracer process points the call at a copy in a scratch folder. The kernel kills the command if the
tracer dies, so no failure of ours lets a write through.

    control.py   starts, rewinds and stops a tracer: what the rest of shardcheck uses
    tracer.py    the tracer's loop
    calls.py     what is done with each system call
    overlay.py   the tree of files that the command sees
    caches.py    the folders that it may really add files to
    libraries.py a way past the tracer for Python's imports, which only read
    kernel.py    ptrace, seccomp and the numbers of the calls
    joining.py   how a process that a daemon has started comes under the tracer
"""
