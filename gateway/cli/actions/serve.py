"""The process around `mcp-gateway serve`: logging, signals, and what it prints once it is up."""

import asyncio
import gc
import multiprocessing
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog
import uvloop

from gateway import __version__
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.cli.actions.welcome import welcome
from gateway.cli.actions.workers import STOP_SIGNALS, supervise
from gateway.cli.failures import one_line_errors
from gateway.server.reload import Reloader, merged
from gateway.server.serving import bind, serving
from gateway.settings.loader import load_settings
from gateway.settings.model import Settings
from gateway.telemetry.logs import logging_to_stderr
from gateway.telemetry.metrics import shared_between_workers

log = structlog.get_logger()

WANTED_DESCRIPTORS = 65_536


def run(file: Path) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    started = load_settings(file, os.environ)
    _raise_descriptor_limit()
    listener, redactor = bind(started.server), Redactor(started.secrets())
    logging = partial(logging_to_stderr, redactor, debug=started.server.debug)

    def work(on_ready: Callable[[], None], first: bool) -> None:
        with one_line_errors(), logging():
            # A later worker must not bring back what a reload has since removed.
            settings = (
                started
                if first or not file.is_file()
                else merged(started, load_settings(file, os.environ), file)
            )
            redactor.learn(settings.secrets())
            uvloop.run(_serve(file, settings, redactor, listener, on_ready, first))

    def report_death(pid: int | None, status: int | None) -> None:
        with logging():
            log.error("a worker died; starting another", pid=pid, status=status)

    if started.server.workers == 1:
        work(lambda: None, True)
        return
    with shared_between_workers():
        supervise(started.server.workers, listener, work, report_death)


async def _serve(
    file: Path,
    settings: Settings,
    redactor: Redactor,
    listener: socket.socket,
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

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, signalled, number)
    if parent := multiprocessing.parent_process():
        loop.add_reader(parent.sentinel, orphaned, parent.sentinel)
    clock, tasks = Clock(), Background()
    async with serving(settings, clock, redactor, listener, hurry) as running:
        reloader = Reloader(file, settings, running.gateway, redactor, clock)
        loop.add_signal_handler(signal.SIGHUP, reloader.asked.set)
        tasks.spawn(reloader.run())
        log.info(
            "listening", host=settings.server.host, port=running.port, pid=os.getpid(), version=__version__
        )
        if first:
            print(
                welcome(settings, running), flush=True, file=sys.stderr if settings.activity.stdout else None
            )
        on_ready()
        gc.freeze()  # what exists by now lives as long as the process, so need never be traced
        await stop.wait()
        await tasks.close()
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
