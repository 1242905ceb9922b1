"""`client.py SOCKET ARGUMENT...` has the server do what `python ARGUMENT...` would."""

import contextlib
import json
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def needs_a_real_start(arguments):
    """A fork cannot honour the interpreter's flags, nor run a `sitecustomize` ahead of torch."""
    first = next((word for word in arguments if word != "-u"), "-")
    if first.startswith("-") and not first.startswith(("-c", "-m")):
        return True
    if "PYTHONHASHSEED" in os.environ:
        return True
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return any(os.path.exists(os.path.join(folder, "sitecustomize.py")) for folder in folders)


def inherited_descriptors():
    descriptors = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if os.get_inheritable(descriptor):
                descriptors.append(descriptor)
    return descriptors


def main(address, *arguments):
    if needs_a_real_start(arguments):
        os.execv(sys.executable, [sys.executable, *arguments])
    descriptors = inherited_descriptors()
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "descriptors": descriptors,
        "client": os.getpid(),
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    socket.send_fds(server, [json.dumps(request).encode()], descriptors)
    for descriptor in descriptors:
        if descriptor != sys.stderr.fileno():
            os.close(descriptor)  # or a pipe would stay open after the fork has closed it

    status = int(server.recv(16))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
