import pytest

from tests.support.harness import ADMIN
from tests.support.waiting import eventually

LOOPBACK = {"allow_networks": ["127.0.0.0/8"]}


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
