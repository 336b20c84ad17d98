"""What tests of webhooks add to a running gateway."""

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
