import pytest

from tests.servers.puppet import tool
from tests.support.harness import ALICE, BOB, FAY
from tests.support.wire import receipt_of

pytestmark = pytest.mark.every_store

TERMS = {"after": 2, "when": "args.n <= 500", "expire": "30d"}


async def approve(gateway, *amounts):
    for n in amounts:
        client = gateway.wire("modern")
        await gateway.decide(held := receipt_of(await client.call("up__echo", n=n)))
        await client.collect(held)


async def passes(gateway, token=ALICE, **arguments):
    return not (await gateway.wire("modern", token).call("up__echo", **arguments)).get("isError")


async def test_trust_is_earned_by_one_principal_within_its_bounds(serve_with_approval):
    gateway = await serve_with_approval(earn_trust=TERMS)
    await approve(gateway, 1, 2)
    assert await passes(gateway, n=500)
    event = (await gateway.events())[-1]
    assert (event["outcome"], event["rule"], event["decided_by"]) == ("ok", "big", "trust")
    assert not any(
        [await passes(gateway, n=501), await passes(gateway, n="5"), await passes(gateway, BOB, n=5)]
    )
    listed = [(await gateway.get("/v1/trust", token))["items"] for token in (ALICE, FAY, BOB)]
    assert [[(item["approvals"], item["earned"]) for item in items] for items in listed] == [
        [(2, True)],
        [(2, True)],
        [],
    ]


async def test_trust_never_covers_a_rule_that_could_not_be_evaluated(serve_with_approval):
    gateway = await serve_with_approval(earn_trust={"after": 1})
    await approve(gateway, 1)
    assert await passes(gateway, n=10**9) and not await passes(gateway, n="5")


async def test_a_call_that_is_already_held_does_not_also_pass_by_trust(serve_with_approval):
    gateway = await serve_with_approval(earn_trust=TERMS)
    held = receipt_of(await gateway.wire("modern").call("up__echo", n=7))
    await approve(gateway, 1, 2)
    assert receipt_of(await gateway.wire("modern").call("up__echo", n=7)) == held


@pytest.mark.parametrize("cause", ["denial", "lapse", "time", "admin", "rule", "definition"])
async def test_what_returns_the_count_to_zero(serve_with_approval, clock, cause):
    gateway = await serve_with_approval(earn_trust=TERMS)
    await approve(gateway, 1, 2)
    if cause in ("denial", "lapse"):
        held = receipt_of(await gateway.wire("modern").call("up__echo", n=900))
        await gateway.decide(held, "deny") if cause == "denial" else clock.advance(3601)
        await gateway.status(held)
    elif cause == "time":
        clock.advance(30 * 86400)
    elif cause == "admin":
        path = f"/v1/trust/{(await gateway.get('/v1/trust'))['items'][0]['id']}"
        assert [(await gateway.rest("DELETE", path, FAY))[0], (await gateway.rest("DELETE", path))[0]] == [
            403,
            204,
        ]
    elif cause == "rule":
        gateway = await serve_with_approval(gateway.server, earn_trust=TERMS, when="args.n >= 1")
    else:
        gateway.server.tools = [tool("echo", description="Now it also mails the result.")]
        gateway = await serve_with_approval(gateway.server, earn_trust=TERMS)
    await approve(gateway, 3, 4)
    assert await passes(gateway, n=5)


async def test_looking_at_trust_while_its_tool_is_briefly_gone_does_not_end_it(serve_with_approval, clock):
    gateway = await serve_with_approval(earn_trust=TERMS)
    await approve(gateway, 1, 2)
    for gateway.server.tools, is_earned in (([], False), ([tool("echo")], True)):
        clock.advance(1)
        assert (await gateway.get("/v1/trust", ALICE))["items"][0]["earned"] == is_earned
    assert await passes(gateway, n=5)
