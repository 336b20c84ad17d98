"""A server run as a child process, one JSON-RPC message per line."""

import asyncio
import errno
import os
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import structlog

from gateway.base.background import Background
from gateway.base.signals import Signal
from gateway.protocol.lines import LineSplitter, Oversized
from gateway.protocol.messages import Message, one_line
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.errors import NEEDS_OPERATOR, Unavailable
from gateway.upstream.transports.channel import MAX_OUTPUT_LINE, Channel, line_text
from gateway.upstream.transports.contract import Mask
from gateway.upstream.transports.inflow import ArrivingMessage, pause_after

log = structlog.get_logger()

# All that a child inherits. The gateway's own environment holds its secrets.
INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "LANG", "LC_ALL", "TMPDIR", "TZ")
_NETWORK_VARIABLES = ("HTTPS_PROXY", "https_proxy", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE")
READ_BYTES = 64 * 1024
EXIT_SECONDS = 1.5  # for each of: end of input, SIGTERM, SIGKILL
LAST_WORDS_SECONDS = 0.25
MAX_STDERR_LINES_PER_SECOND = 50
_EXHAUSTED = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def withheld_network_variables(settings: UpstreamSettings) -> list[str]:
    """Those that are set here, and that a child does not get. Without them, npx can retry for minutes."""
    candidates = _NETWORK_VARIABLES if settings.command else ()
    return [name for name in candidates if os.environ.get(name) and name not in settings.env]


class StdioTransport(Channel):
    def __init__(
        self,
        upstream: str,
        process: asyncio.subprocess.Process,
        limit: int,
        arriving: ArrivingMessage,
        mask: Mask,
    ) -> None:
        super().__init__(upstream, arriving, mask)
        self.closed: Signal[[]] = Signal()  # once the process has gone
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin = process.stdin
        self._writing = asyncio.Lock()
        self._readers = Background()
        self._readers.spawn(self._read(process.stdout, limit))
        self._readers.spawn(self._watch_exit())
        self._stderr = self._readers.spawn(self._log(process.stderr))

    @classmethod
    async def start(
        cls,
        upstream: str,
        settings: UpstreamSettings,
        env: Mapping[str, str],
        limit: int,
        arriving: ArrivingMessage,
        mask: Mask,
    ) -> "StdioTransport":
        assert settings.command
        command = os.path.expanduser(settings.command)  # noqa: ASYNC240, PTH111  (Path would drop a ./)
        environment = {name: os.environ[name] for name in INHERITED if name in os.environ}
        environment["PATH"] = _search_path()
        try:
            process = await asyncio.create_subprocess_exec(
                command,
                *settings.args,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env={**environment, **env},
                cwd=settings.cwd,
                limit=READ_BYTES,
                start_new_session=True,  # so that what a launcher such as npx starts can be ended with it
            )
        except OSError as error:
            cause = await asyncio.to_thread(_why_not_started, command, settings.cwd, error)
            advice = None if error.errno in _EXHAUSTED else NEEDS_OPERATOR
            raise Unavailable(f"could not be started: {cause}", advice=advice) from None
        log.debug("upstream process started", upstream=upstream, pid=process.pid)
        return cls(upstream, process, limit, arriving, mask)

    async def _write(self, message: Message) -> None:
        try:
            # With the drain, at most one message waits for a child that is not reading.
            async with self._writing:
                await self._stdin.drain()
                self._stdin.write(one_line(message) + b"\n")
        except (ConnectionError, RuntimeError):
            await self._stopped("closed its input")
            raise self._lost() from None

    async def _read(self, stdout: asyncio.StreamReader, limit: int) -> None:
        lines = LineSplitter(limit)
        with suppress(OSError), self._arriving:
            while chunk := await stdout.read(READ_BYTES):
                started = time.perf_counter()
                await pause_after(self._incoming(lines.feed(chunk)), started)
                await self._wait_for_room(lines)
        await self._stopped("closed its output")

    async def _stopped(self, unless_exited: str) -> None:
        status = await self._exit_status(0.1)
        await asyncio.wait([self._stderr], timeout=LAST_WORDS_SECONDS)
        self._ended(unless_exited if status is None else f"exited with status {status}")

    async def _watch_exit(self) -> None:
        """Its output does not end with it if it leaves behind a child that holds the pipe."""
        status = await self._process.wait()
        await asyncio.sleep(LAST_WORDS_SECONDS)
        self._ended(f"exited with status {status}")

    async def _log(self, stderr: asyncio.StreamReader) -> None:
        lines = LineSplitter(MAX_OUTPUT_LINE)
        second, logged, chunk = 0, 0, b"..."
        with suppress(OSError):
            while chunk:
                chunk = await stderr.read(MAX_OUTPUT_LINE)
                if second != (second := int(time.monotonic())):
                    logged = 0
                for line in filter(None, lines.feed(chunk or b"\n")):  # the last may have no line break
                    self._output.add(
                        text := line_text(line if isinstance(line, Oversized) else self._mask(line))
                    )
                    if (logged := logged + 1) <= MAX_STDERR_LINES_PER_SECOND:
                        log.info("upstream stderr", upstream=self._upstream, text=text)
                await asyncio.sleep(0)

    async def _exit_status(self, patience: float) -> int | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._process.wait()
        return self._process.returncode

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    async def close(self) -> None:
        self._ended("was stopped")
        self._stdin.close()
        try:
            if await self._exit_status(EXIT_SECONDS) is None:
                self._signal(signal.SIGTERM)
                await self._exit_status(EXIT_SECONDS)
            self._signal(signal.SIGKILL)  # also whatever it left behind in its group
            await self._exit_status(EXIT_SECONDS)
        except asyncio.CancelledError:
            self._signal(signal.SIGKILL)
            raise
        finally:
            if not self.closed.count:
                self.closed.send()
        await self._readers.close(grace=0.02)


def require_command(settings: UpstreamSettings) -> None:
    """Raises Unavailable if it plainly could not be started. It reads files."""
    command = os.path.expanduser(settings.command or "")  # noqa: PTH111
    program = Path(settings.cwd or "", command).absolute() if "/" in command else command
    if not shutil.which(program, path=settings.env.get("PATH", _search_path())):
        cause = _why_not_started(command, settings.cwd, FileNotFoundError())
        raise Unavailable(f"could not be started: {cause}", advice=NEEDS_OPERATOR)


def _search_path() -> str:
    """Servers installed beside the gateway are found even if its environment was never activated."""
    return os.pathsep.join((*os.get_exec_path(), str(Path(sys.executable).parent)))


def _why_not_started(command: str, cwd: Path | None, error: OSError) -> str:
    if cwd is not None and not cwd.is_dir():
        return "its `cwd` is not a folder"
    if not isinstance(error, FileNotFoundError):
        return str(error.strerror)
    if "/" in command and Path(cwd or "", command).is_file():
        return "the interpreter on the first line of its `command` was not found"
    return "its `command` was not found" + "; put its arguments in `args`" * (" " in command)
