"""The process around `mcp-gateway serve`: logging, signals, and what it prints once it is up."""

import asyncio
import gc
import multiprocessing
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
import uvloop

from gateway import __version__
from gateway.cli.failures import one_line_errors
from gateway.cli.welcome import welcome
from gateway.cli.workers import supervise
from gateway.clock import Clock
from gateway.logs import logging_to_stderr
from gateway.redaction import Redactor
from gateway.server import bind, serving
from gateway.settings.model import Settings

log = structlog.get_logger()

WANTED_DESCRIPTORS = 65_536
# Python's default of 700 is less than a few open calls hold, so it would trace them again and again.
YOUNG_OBJECTS = 20_000


def run(settings: Settings) -> None:
    _raise_descriptor_limit()
    listener = bind(settings.server)
    # A closing terminal gets the same orderly end, unless nohup has asked for it to be ignored.
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    stop_signals += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    logging = partial(logging_to_stderr, Redactor(settings.secrets()), debug=settings.server.debug)

    def work(on_ready: Callable[[], None], first: bool) -> None:
        with one_line_errors(), logging():
            uvloop.run(_serve(settings, listener, stop_signals, on_ready, first))

    def report_death(pid: int | None, status: int | None) -> None:
        with logging():
            log.error("a worker died; starting another", pid=pid, status=status)

    if settings.server.workers == 1:
        work(lambda: None, True)
    else:
        supervise(settings.server.workers, listener, work, stop_signals, report_death)


async def _serve(
    settings: Settings,
    listener: socket.socket,
    stop_signals: list[signal.Signals],
    on_ready: Callable[[], None],
    first: bool,
) -> None:
    loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def signalled(number: int) -> None:
        # Only a person's second Ctrl-C hurries: a service manager may well send SIGTERM twice.
        (hurry if stop.is_set() and number == signal.SIGINT else stop).set()

    def orphaned(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        stop.set()

    for number in stop_signals:
        loop.add_signal_handler(number, signalled, number)
    if parent := multiprocessing.parent_process():
        loop.add_reader(parent.sentinel, orphaned, parent.sentinel)
    async with serving(settings, Clock(), listener, hurry) as running:
        log.info(
            "listening", host=settings.server.host, port=running.port, pid=os.getpid(), version=__version__
        )
        if first:
            print(welcome(settings, running), flush=True)
        on_ready()
        gc.freeze()  # what exists by now lives as long as the process, so need never be traced
        gc.set_threshold(YOUNG_OBJECTS)
        await stop.wait()
        log.info(
            "shutting down once running calls finish; a second Ctrl-C ends them",
            seconds=settings.server.drain,
        )


def _raise_descriptor_limit() -> None:
    """Each stream takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(WANTED_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
