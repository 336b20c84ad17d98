import asyncio
import hashlib
import hmac
import ssl
import subprocess
import sys
from datetime import datetime
from email.utils import formatdate

import pytest
import standardwebhooks
import trustme
from aiohttp import web

from gateway.webhooks import InvalidDelivery, verify
from tests.support.harness import ALICE
from tests.support.ports import free_port
from tests.support.processes import ROOT, listening
from tests.support.waiting import eventually
from tests.support.wire import text_of

pytestmark = pytest.mark.every_store

SECRET = "whsec_" + "QUJD" * 8


def by_the_formula(secret, delivery):
    signed = delivery.headers["X-Cortex-Timestamp"].encode() + b"." + delivery.body
    return (
        delivery.headers["X-Cortex-Signature"]
        == "sha256=" + hmac.new(secret.encode(), signed, hashlib.sha256).hexdigest()
    )


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_delivery_verifies_in_three_ways(serve_with_webhooks, receiver, tmp_path, scheme):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    if scheme == "https":
        await receiver.stop()
        await receiver.start(ssl_context=tls)
        receiver.url = receiver.url.replace("http:", "https:")
    gateway = await serve_with_webhooks(webhooks={"ca": "ca.pem"})
    secret = (await gateway.register(actions=["deploy"]))["webhook_secret"]
    trigger_id = await gateway.propose(note="naïve ☃", big=10**30)
    delivery = await receiver.nth(1)
    assert by_the_formula(secret, delivery)
    assert standardwebhooks.Webhook(secret).verify(delivery.body, dict(delivery.headers)) == delivery.json
    envelope = verify(secret, delivery.headers, delivery.body)
    assert (envelope.trigger_id, envelope.type, envelope.action, envelope.principal) == (
        trigger_id,
        "action",
        "deploy",
        "alice",
    )
    assert envelope.data == {"note": "naïve ☃", "big": 10**30}
    assert envelope.idempotency_key == delivery.headers["X-Cortex-Idempotency-Key"]
    assert envelope.callbacks.complete == f"http://localhost:{gateway.port}/v1/triggers/{trigger_id}/complete"
    for arguments, now in [
        ((secret, delivery.headers, delivery.body + b" "), None),
        ((SECRET, delivery.headers, delivery.body), None),
        ((secret, {}, delivery.body), None),
        *(((secret, delivery.headers, delivery.body), delivery.time + off) for off in (302, -302)),
    ]:
        with pytest.raises(InvalidDelivery):
            verify(*arguments, now=now)
    (attempt,) = (await gateway.reaches(trigger_id, status="delivered"))["attempts"]
    assert (attempt["status"], attempt["response"]) == (200, "said 200")
    assert not any(
        secret[6:].encode() in file.read_bytes() for file in tmp_path.glob("gateway.db*") if file.is_file()
    )
    if scheme == "https":
        distrustful = await serve_with_webhooks()
        trigger = await distrustful.reaches(await distrustful.propose(), failures=1)
        assert "not trusted" in trigger["attempts"][0]["error"]


async def test_eight_attempts_on_schedule_then_death_then_a_replay(serve_with_webhooks, receiver, clock):
    gateway = await serve_with_webhooks()
    await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: 500
    trigger_id, waits = await gateway.propose(), [1, 5, 30, 120, 600, 3600, 21600, 86400]
    for number, wait in enumerate(waits, start=1):
        trigger = await gateway.reaches(trigger_id, status="pending", failures=number)
        clock.advance(max(wait, datetime.fromisoformat(trigger["due_at"]).timestamp() - clock.now()) - 0.05)
    await gateway.reaches(trigger_id, status="dead")
    gaps = [later.time - earlier.time for earlier, later in zip(receiver.got, receiver.got[1:], strict=False)]
    assert len(gaps) == 7 and all(wait <= gap < 2 * wait + 3 for wait, gap in zip(waits, gaps, strict=False))
    receiver.answer = lambda delivery: 204
    assert (await gateway.rest("POST", f"/v1/triggers/{trigger_id}/replay", ALICE))[0] == 403
    assert (await gateway.rest("POST", f"/v1/triggers/{trigger_id}/replay"))[0] == 200
    assert len((await gateway.reaches(trigger_id, status="delivered"))["attempts"]) == 9
    assert len({(each.body, each.headers["X-Cortex-Idempotency-Key"]) for each in receiver.got}) == 1
    assert len({each.headers["X-Cortex-Timestamp"] for each in receiver.got}) == 9
    assert (await gateway.rest("POST", f"/v1/triggers/{trigger_id}/replay"))[0] == 409


async def test_a_hanging_handler_times_out_and_delays_no_other(serve_with_webhooks, receiver, clock):
    gateway = await serve_with_webhooks(webhooks={"concurrency": 2, "retry_schedule": ["1h"]})
    await gateway.register(path="/hangs", actions=["slow"]), await gateway.register(actions=["quick"])
    receiver.answer = lambda delivery: asyncio.Future() if "hangs" in delivery.path else 200
    slow = [await gateway.propose("slow") for _ in range(5)]
    await gateway.reaches(await gateway.propose("quick"), status="delivered")
    assert len(receiver.got) == 3
    clock.advance(30)
    assert (await gateway.reaches(slow[0], failures=1))["attempts"][0]["error"] == "no answer within 30 s"


async def test_a_redirect_fails_and_410_disables(serve_with_webhooks, receiver, clock):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1m", "1m"]})
    handler = await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: web.Response(status=307, headers={"Location": "/elsewhere"})
    await gateway.reaches(first := await gateway.propose(), failures=1)
    receiver.answer = lambda delivery: 410
    await gateway.reaches(second := await gateway.propose(), status="dead")
    clock.advance(60)
    await gateway.reaches(first, status="dead")
    assert [each.path for each in receiver.got] == ["/hook"] * 2
    assert "action__propose" not in await gateway.wire("modern").tool_names()
    assert (await gateway.cli("triggers", "replay", "--since", "1h", "--json")).json["skipped"] == 2
    receiver.answer = lambda delivery: 200
    assert (await gateway.cli("handlers", "enable", handler["id"])).status == 0
    assert (await gateway.rest("POST", "/v1/triggers/replay", json={"since": "30s"}))[1]["replayed"] == 1
    await gateway.reaches(first, status="delivered")
    listed = await gateway.cli("triggers", "list", "--status", "dead")
    assert second in listed.out and first not in listed.out


async def test_a_dead_trigger_is_announced_but_that_announcements_death_is_not(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1ms"]})
    await gateway.register(actions=["deploy"], events=["trigger.dead"])
    receiver.answer = lambda delivery: 500
    trigger_id, notice = await gateway.propose(), (await receiver.nth(2)).json
    assert (notice["type"], notice["data"]["trigger_id"]) == ("trigger.dead", trigger_id)
    await gateway.reaches(notice["trigger_id"], status="dead")
    assert len((await gateway.get("/v1/triggers"))["items"]) == 2


async def test_rotation_signs_with_both_secrets_until_the_overlap_ends(serve_with_webhooks, receiver, clock):
    gateway = await serve_with_webhooks()
    handler = await gateway.register(actions=["deploy"])
    _, rotated = await gateway.rest("POST", f"/v1/handlers/{handler['id']}/rotate", json={"overlap": "1m"})
    old, new = handler["webhook_secret"], rotated["webhook_secret"]
    await gateway.propose()
    during = await receiver.nth(1)
    for secret in (old, new):
        assert verify(secret, during.headers, during.body) and standardwebhooks.Webhook(secret).verify(
            during.body, dict(during.headers)
        )
    await gateway.stop()
    clock.advance(61)
    await (await serve_with_webhooks(secret="now there is a configured secret")).propose()
    after = await receiver.nth(2)
    assert by_the_formula(new, after)
    with pytest.raises(InvalidDelivery):
        verify(old, after.headers, after.body)


async def test_a_removed_handlers_triggers_die(serve_with_webhooks, receiver):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1h"]})
    handler, receiver.answer = await gateway.register(actions=["deploy"]), lambda delivery: 500
    await gateway.reaches(trigger_id := await gateway.propose(), failures=1)
    assert (await gateway.rest("DELETE", f"/v1/handlers/{handler['id']}"))[0] == 204
    await gateway.reaches(trigger_id, status="dead", note="Its handler was removed")


async def test_the_example_handler_serves_a_declared_action(serve_with_webhooks):
    port = free_port()
    command, environment = (
        [sys.executable, ROOT / "examples" / "handler.py", port],
        {"WEBHOOK_SECRET": SECRET, "PYTHONPATH": str(ROOT)},
    )
    with listening(command, port, env=environment, stdout=subprocess.PIPE, text=True) as example:
        gateway = await serve_with_webhooks(
            webhooks={
                "handlers": [{"url": f"http://127.0.0.1:{port}/", "secret": SECRET, "actions": ["deploy"]}]
            }
        )
        await gateway.reaches(await gateway.propose(version=7), status="delivered")
        assert example.stdout.readline() == "deploy for alice: {'version': 7}\n"
    assert "Actions: deploy." in text_of(await gateway.wire("modern").call("action__propose", action="other"))


async def test_a_410_also_kills_triggers_that_are_waiting_to_retry(serve_with_webhooks, receiver, clock):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["6h", "6h"]})
    await gateway.register(actions=["deploy"])
    receiver.answer = lambda delivery: delivery.json["data"]["status"]
    await gateway.reaches(waiting := await gateway.propose(status=500), failures=1)
    await gateway.reaches(await gateway.propose(status=410), status="dead")
    clock.advance(5)
    await gateway.reaches(waiting, status="dead")


async def test_triggers_stored_while_their_handler_is_removed_are_not_stranded(
    serve_with_webhooks, receiver, clock
):
    gateway = await serve_with_webhooks()
    handler, client = await gateway.register(events=["tool_call.completed"]), gateway.wire("modern")
    receiver.answer = lambda delivery: 500
    calls = asyncio.gather(*(client.call("action__pending") for _ in range(40)))
    await receiver.nth(1)
    await gateway.rest("DELETE", f"/v1/handlers/{handler['id']}")
    await calls
    clock.advance(61)

    async def none_pending():
        return not (await gateway.get("/v1/triggers", status="pending"))["items"]

    await eventually(none_pending)


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_honoured_and_retries_are_spread(serve_with_webhooks, receiver, clock, as_date):
    gateway = await serve_with_webhooks(webhooks={"retry_schedule": ["1s", "1h", "1h"]})
    await gateway.register(actions=["deploy"], path="/a%3Ab?sig=c%2Fd")
    start = clock.now()
    asked = formatdate(start + 31, usegmt=True) if as_date else "30"
    receiver.answer = lambda delivery: web.Response(status=429, headers={"Retry-After": asked})
    triggers = [await gateway.propose(number=number) for number in range(12)]

    async def delays(failures):
        found = [await gateway.reaches(trigger, failures=failures) for trigger in triggers]
        return [datetime.fromisoformat(trigger["due_at"]).timestamp() - start for trigger in found]

    first = await delays(1)
    assert min(first) >= 30 and max(first) - min(first) > 1 and len(receiver.got) == 12
    assert receiver.got[0].target == "/hook/a%3Ab?sig=c%2Fd"
    clock.advance(60)
    assert min(await delays(2)) >= 3600  # it never shortens the schedule
