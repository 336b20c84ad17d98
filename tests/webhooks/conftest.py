import inspect
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.servers.loopback import LoopbackServer
from tests.support.harness import ADMIN
from tests.support.waiting import eventually

LOOPBACK = {"allow_networks": ["127.0.0.0/8"]}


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


@pytest.fixture
async def receiver(aiohttp_server, clock):
    return await Receiver(aiohttp_server, clock).start()


def equip(gateway, receiver):
    async def register(token=ADMIN, path="", **wanted):
        status, body = await gateway.rest(
            "POST", "/v1/handlers", token, json={"url": receiver.url + path, **wanted}
        )
        assert status == 201, body
        return body

    async def propose(action="deploy", client=None, **payload):
        result = await (client or gateway.wire("modern")).call(
            "action__propose", action=action, payload=payload
        )
        return result["structuredContent"]["trigger_id"]

    async def reaches(trigger_id, **wanted):
        async def check():
            trigger = await gateway.get(f"/v1/triggers/{trigger_id}")
            return trigger.items() >= wanted.items() and trigger

        return await eventually(check)

    gateway.register, gateway.propose, gateway.reaches = register, propose, reaches
    return gateway


@pytest.fixture
def serve_with_webhooks(serve, receiver):
    async def start(upstreams=None, rules=None, webhooks=None, **config):
        config = {"webhooks": LOOPBACK | (webhooks or {}), "approvals": {"hold": "1ms"}, **config}
        return equip(await serve(upstreams, rules, **config), receiver)

    return start


@pytest.fixture
def replicas_with_webhooks(replicas, receiver):
    async def start(**webhooks):
        config = {"webhooks": LOOPBACK | webhooks, "limits": {"requests_per_second": 100_000}}
        return equip(await replicas({}, **config), receiver)

    return start
