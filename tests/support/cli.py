"""Runs `mcp-gateway`, and gives its exit status and all that it printed."""

import asyncio
import io
import json
import os
import subprocess
import sys
from contextlib import ExitStack, chdir, nullcontext, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from gateway.cli import run


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


async def cli(*arguments, cwd=".", **environment):
    """In this process, on a thread, since the gateway that it calls needs the event loop."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))

    def status():
        try:
            run(list(map(str, arguments)))
        except SystemExit as end:
            if isinstance(end.code, str):
                print(end.code, file=err)
                return 1
            return end.code or 0

    with ExitStack() as stack:
        stack.enter_context(chdir(cwd))
        stack.enter_context(redirect_stdout(out))
        stack.enter_context(redirect_stderr(err))
        stack.enter_context(patch.dict(os.environ, environment))
        # It would set up logging for the whole process, and the tests capture that.
        stack.enter_context(patch("gateway.cli.api_client.logging_to_stderr", lambda *_, **__: nullcontext()))
        return Ran(await asyncio.to_thread(status), *(each.buffer.getvalue().decode() for each in (out, err)))


async def cli_process(*arguments, cwd=None):
    """As a process of its own, which costs a second. `check` needs one: it takes signals and the log."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "gateway", *map(str, arguments)),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    out, err = await process.communicate()
    assert b"Traceback" not in err, err.decode()
    return Ran(process.returncode, out.decode(), err.decode())
