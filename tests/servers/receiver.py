"""A webhook's handler."""

import inspect
import json
from types import SimpleNamespace

from aiohttp import web

from tests.servers.loopback import LoopbackServer
from tests.support.waiting import eventually


class Receiver(LoopbackServer):
    """`answer(delivery)` gives a status or a response."""

    def __init__(self, aiohttp_server, clock):
        super().__init__(aiohttp_server)
        self.clock, self.got, self.answer = clock, [], lambda delivery: 200
        self.url = f"http://127.0.0.1:{self.port}/hook"

    def application(self):
        app = web.Application()
        app.router.add_post("/{path:.*}", self._handle)
        return app

    async def nth(self, number):
        await eventually(lambda: len(self.got) >= number)
        return self.got[number - 1]

    async def _handle(self, request):
        body = await request.read()
        delivery = SimpleNamespace(
            body=body,
            json=json.loads(body),
            headers=request.headers,
            path=request.path,
            target=request.raw_path,
            time=self.clock.now(),
        )
        self.got.append(delivery)
        answer = self.answer(delivery)
        answer = await answer if inspect.isawaitable(answer) else answer
        return web.Response(status=answer, text=f"said {answer}") if isinstance(answer, int) else answer
