"""The official clients check a result against its tool's outputSchema, and a receipt must get past that."""

import asyncio
import json
import re
import sys

import pytest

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
