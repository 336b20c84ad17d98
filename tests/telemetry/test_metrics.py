import os
import signal

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.store.contract import StoreError
from gateway.telemetry import metrics
from tests.support.harness import ADMIN, ALICE, TOKENS, Harness
from tests.support.ports import free_port
from tests.support.processes import GatewayProcess
from tests.support.waiting import eventually


async def scrape(http, url, token=ADMIN):
    async with http.get(
        f"{url}/metrics", headers={"Authorization": f"Bearer {token}"} if token else {}
    ) as got:
        families = text_string_to_metric_families(await got.text())
    return {
        (
            sample.name.removeprefix("mcp_gateway_"),
            *(value for _, value in sorted(sample.labels.items())),
        ): sample.value
        for family in families
        for sample in family.samples
    }


async def test_calls_health_and_backlogs_with_no_label_from_a_caller(serve, puppet, http, monkeypatch):
    nowhere, up = f"http://127.0.0.1:{free_port()}", await puppet("modern")
    gateway = await serve(
        {"up": {"url": up.url, "unlisted_tools": "forward"}, "gone": {"url": nowhere}},
        [{"tools": ["up__echo"], "when": "args.n > 1", "effect": "approve"}],
        approvals={"hold": "1ms"},
        webhooks={"allow_networks": ["127.0.0.0/8"]},
    )
    await gateway.rest("POST", "/v1/handlers", json={"url": nowhere, "events": ["decision.created"]})
    client = gateway.wire("modern")
    for n in range(3):
        await client.call("up__echo", n=n)
        await client.call(f"up__made_up_{n}")
        await client.error("tools/call", name=f"unknown_{n}")
    monkeypatch.setattr(metrics, "MAX_SERIES", 4)
    await client.call("action__pending")

    found = await scrape(http, gateway.url)
    assert {key[1:]: value for key, value in found.items() if key[0] == "tool_calls_total"} == {
        ("ok", "up__echo", "up"): 2,
        ("pending_approval", "up__echo", "up"): 1,
        ("ok", "other", "up"): 3,
        ("invalid", "other", ""): 3,
        ("ok", "other", "action"): 1,
    }
    assert found["tool_call_duration_seconds_count", "up"] == 5
    assert (found["upstream_up", "up"], found["upstream_up", "gone"]) == (1, 0)
    assert found["pending_decisions",] == found["webhook_backlog",] == found["store_up",] == 1
    assert [(await gateway.rest("GET", "/metrics", token))[0] for token in (None, ALICE)] == [401, 403]


async def test_public_metrics_outlast_the_store(serve, http, store_class, monkeypatch):
    async def fail(*_):
        raise StoreError("down")

    gateway = await serve(server={"metrics": "public"})
    monkeypatch.setattr(store_class, "count", fail)
    found = await scrape(http, gateway.url, None)
    assert found["store_up",] == 0 and ("pending_decisions",) not in found


@pytest.mark.slow
async def test_any_worker_reports_the_calls_of_all_even_of_dead_ones(tmp_path, puppet):
    upstreams = {"up": {"url": (await puppet("modern")).url}}
    config = {"server": {"workers": 2}, "auth": {"tokens": TOKENS}, "upstreams": upstreams}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
        with GatewayProcess(tmp_path, config).running() as gateway:
            await eventually(lambda: len(gateway.logged("listening")) == 2)
            for number, worker in enumerate(gateway.logged("listening"), start=1):
                for _ in range(10):
                    await Harness(http, gateway.url).wire("modern").call("up__echo")
                os.kill(worker["pid"], signal.SIGKILL)
                await eventually(lambda n=number: len(gateway.logged("a worker died; starting another")) == n)
                assert (await scrape(http, gateway.url))[
                    "tool_calls_total", "ok", "up__echo", "up"
                ] == 10 * number


async def test_a_store_that_only_reads_is_up_and_not_ready(serve, http, store_class, monkeypatch):
    async def fail(*_):
        raise StoreError("read-only")

    gateway = await serve()
    assert (await scrape(http, gateway.url))["ready",] == 1
    monkeypatch.setattr(store_class, "ping", fail)
    found = await scrape(http, gateway.url)
    assert (found["store_up",], found["ready",]) == (1, 0)
