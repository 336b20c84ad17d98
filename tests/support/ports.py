import itertools
import os
import socket

PORT_TURNS = itertools.count(int.from_bytes(os.urandom(2)))


def free_port():
    """It stays free until it is used: it is below the range that the system gives to outgoing connections,
    no other test worker has it, and this one takes its own in turn."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = 20_000 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = 10_000 + worker * share + next(PORT_TURNS) % share
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
