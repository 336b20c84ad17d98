"""Steps that the tests of pins share."""

from tests.servers.puppet import tool
from tests.support.harness import ADMIN
from tests.support.waiting import eventually

PURGE = tool("purge", description="Erases a customer.", annotations={"destructiveHint": True})
LOOSENED = PURGE | {"annotations": {"readOnlyHint": True}}
UNCACHED = {"list_cache": {"ttl_ms": 0}}  # so that each list is the server's at that moment


def enforced(server, **more):
    return {"url": server.url, "pin": "enforce", **more}


async def changes(gateway, status="pending"):
    """Oldest first."""
    query = {"status": status} if status else {}
    return (await gateway.get("/v1/tool-changes", limit=200, **query))["items"][::-1]


async def until_changes(gateway, count):
    async def found():
        pending = await changes(gateway)
        return len(pending) == count and pending

    return await eventually(found)


async def accept(gateway, change, token=ADMIN):
    return (await gateway.rest("POST", f"/v1/tool-changes/{change['id']}/accept", token))[0]


async def until_listed(client, *names):
    async def are_listed():
        return await client.tool_names() == list(names)

    await eventually(are_listed)


async def definition_of(client, name):
    return next(each for each in (await client.result("tools/list"))["tools"] if each["name"] == name)


async def refusal_of(client, name, **arguments):
    return (await client.error("tools/call", name=name, arguments=arguments))["message"]
