"""Runs several copies of the gateway on one listening socket, and replaces those that die."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

# A worker that lived for less than this is replaced only after this long.
RESPAWN_SECONDS = 1.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Told what to call once it serves, and whether it is the very first.
Work = Callable[[Callable[[], None], bool], None]


def supervise(
    count: int,
    listener: socket.socket,
    work: Work,
    report_death: Callable[[int | None, int | None], None],
) -> None:
    """This process has no threads and no event loop, which is what makes forking it safe."""
    fork = multiprocessing.get_context("fork")
    workers: dict[BaseProcess, float] = {}  # when each started
    due: list[float] = []
    stop_requests = 0
    woken, waker = socket.socketpair()

    def start(on_ready: Callable[[], None], *, first: bool = False) -> BaseProcess:
        def run() -> None:
            os.setpgrp()  # a terminal's Ctrl-C must reach it once, from here, and not twice
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            for number in (signal.SIGTTOU, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            work(on_ready, first)

        worker = fork.Process(target=run)
        worker.start()
        workers[worker] = time.monotonic()
        return worker

    def stop(number: int, _frame: object) -> None:
        nonlocal stop_requests
        stop_requests += 1
        listener.close()
        waker.send(bytes([number]))

    def pass_on(number: int, _frame: object) -> None:
        waker.send(bytes([number]))

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    # One goes ahead, so that a fault in the configuration or the store is reported once, and ends it all.
    ready, tell_ready = fork.Pipe(duplex=False)
    first = start(lambda: tell_ready.send(True), first=True)
    if wait([ready, first.sentinel, woken]) == [first.sentinel]:
        first.join()
        sys.exit(first.exitcode or 1)
    signal.signal(signal.SIGHUP, pass_on)
    due += [0.0] * (count - 1)
    while workers or not stop_requests:
        while due and due[0] <= time.monotonic() and not stop_requests:
            due.pop(0)
            start(lambda: None)
        pause = max(due[0] - time.monotonic(), 0) if due and not stop_requests else None
        if woken in wait([woken, *(worker.sentinel for worker in workers)], pause):
            (received,) = woken.recv(1)
            for worker in workers:
                if worker.pid is not None and worker.is_alive():
                    os.kill(worker.pid, received)
        for worker in [worker for worker in workers if not worker.is_alive()]:
            due = sorted([*due, workers.pop(worker) + RESPAWN_SECONDS])
            if not stop_requests:
                report_death(worker.pid, worker.exitcode)
            worker.close()
