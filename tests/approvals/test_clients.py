"""The official clients check a result against its tool's outputSchema, and a receipt must get past that."""

import asyncio
import json
import re
import sys

import pytest
from ruamel.yaml import YAML

from tests.support.cli import cli
from tests.support.harness import ALICE
from tests.support.processes import ROOT, node_package
from tests.support.waiting import eventually
from tests.support.wire import ERAS

REFUND = {"order_id": "A-1003", "amount": 250}


@pytest.fixture
async def shop(serve):
    return await serve(
        {
            "shop": {
                "command": sys.executable,
                "args": ["-m", "gateway", "demo", "shop"],
                "isolation": "shared",
            }
        },
        policy={"files": [str(ROOT / "policies" / "demo-shop.yaml")]},
        approvals={"hold": "10ms"},
    )


@pytest.mark.parametrize("era", ERAS)
async def test_the_python_client_gets_a_receipt_and_then_the_result(shop, era):
    async with shop.sdk(era) as client:
        assert next(
            tool for tool in (await client.list_tools()).tools if tool.name == "shop__refund"
        ).output_schema
        receipt = await client.call_tool("shop__refund", REFUND)
        await shop.decide(held := re.search(r"dec_\w+", receipt.content[0].text)[0])
        result = await client.call_tool("action__wait", {"decision_id": held})
    assert receipt.is_error and result.structured_content["refunded"] == 250


async def test_the_typescript_client_does_too(shop):
    script = ROOT / "tests" / "servers" / "typescript_approval.mjs"
    arguments = (script, node_package("sdk"), f"{shop.url}/mcp", ALICE, json.dumps(REFUND))
    process = await asyncio.create_subprocess_exec("node", *arguments, stdout=asyncio.subprocess.PIPE)
    assert await process.stdout.readline() == b"pending_approval\n"
    await shop.decide(*await eventually(shop.pending))
    assert json.loads((await process.communicate())[0])["refunded"] == 250


@pytest.mark.parametrize("era", ERAS)
async def test_a_client_with_a_five_second_timeout_completes_a_held_call_under_inits_settings(
    serve_with_approval, tmp_path, clock, era
):
    await cli("init", "-c", tmp_path / "new" / "gateway.yaml")
    written = YAML(typ="safe").load(tmp_path / "new" / "gateway.yaml")["approvals"]
    assert written == {"hold": "3s", "wait": "20s", "notify": "approvers"}
    gateway = await serve_with_approval(approvals=written)
    async with gateway.sdk(era, read_timeout_seconds=5) as client:
        call = asyncio.ensure_future(client.call_tool("up__echo", {"n": 1}))
        (held,) = await eventually(gateway.pending)
        while not (await asyncio.wait([call], timeout=0.1))[0]:
            clock.advance(1)
        assert held in (await call).content[0].text
        waiting = asyncio.ensure_future(client.call_tool("action__wait", {"decision_id": held}))
        await gateway.decide(held)
        assert (await waiting).content[0].text == '{"n": 1}' and gateway.runs() == [{"n": 1}]


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
async def test_after_a_wait_has_timed_out_the_next_ones_fit(serve_with_approval, era):
    gateway = await serve_with_approval(approvals={"wait": "1h"})
    async with gateway.sdk(era) as client:
        await client.call_tool("up__echo", {"n": 1})
        named = {"decision_id": (await gateway.pending())[0]}
        with pytest.raises(Exception, match=r"(?i)timed out"):
            await client.call_tool("action__wait", named, read_timeout_seconds=2)
        assert (await client.call_tool("action__wait", named)).is_error
        await gateway.decide(named["decision_id"])
        assert (await client.call_tool("action__wait", named)).content[0].text == '{"n": 1}'
