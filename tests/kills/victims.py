"""The processes that get killed, and are then started again."""

import asyncio
import os
import random
import subprocess
import time
from contextlib import ExitStack, suppress

import aiohttp

from tests.support.processes import ROOT

START_SECONDS = 120


class Victim:
    def __init__(self, kind):
        self.kind = kind
        self.outages = []  # each as [when it was killed, when it was ready again]
        self.coming_back = None

    @property
    def is_up(self):
        return self.coming_back is None or self.coming_back.done()

    def kill_and_restart(self):
        async def come_back():
            await asyncio.sleep(random.uniform(0, 0.5))
            async with asyncio.timeout(START_SECONDS):
                await self.start()
            outage[1] = time.time()

        if self.coming_back:
            self.coming_back.result()
        self.outages.append(outage := [time.time(), None])
        self.kill()
        self.coming_back = asyncio.create_task(come_back())


class Program(Victim):
    """It is started until it answers at `url`, since a gateway exits if its store is down at the start."""

    def __init__(self, kind, command, url, log, http):
        super().__init__(kind)
        self.url, self._command, self._log, self._http, self._process = (
            url,
            list(map(str, command)),
            log,
            http,
            None,
        )

    async def start(self):
        while True:
            if self._process is None or self._process.poll() is not None:
                self._spawn()
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(2), self._http.get(f"{self.url}/ready") as response:
                    if response.status != 503:
                        return
            await asyncio.sleep(0.05)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _spawn(self):
        with self._log.open("a") as log:
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            self._process = subprocess.Popen(
                self._command, stdout=subprocess.DEVNULL, stderr=log, env=environment
            )


class StoreServer(Victim):
    def __init__(self, server):
        super().__init__("store")
        self._server, self._life = server, ExitStack()

    async def start(self):
        await asyncio.to_thread(self._life.enter_context, self._server.running())

    def kill(self):
        self._server.kill()
        self._life.close()

    def stop(self):
        self._life.close()
