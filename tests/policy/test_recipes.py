"""The manual's policies pass their own tests, and a running gateway agrees with the recipes' tests."""

from datetime import datetime

import pytest
from ruamel.yaml import YAML

from tests.servers.puppet import tool
from tests.support.cli import cli
from tests.support.processes import ROOT

OUTCOMES = {None: "allow", "pending_approval": "approve", "denied": "deny", "over_budget": "over_budget"}


def policies_in(page):
    blocks = (ROOT / "docs" / f"{page}.md").read_text().split("```yaml\n")[1:]
    return [text for block in blocks if "\ntests:" in (text := block.partition("```")[0])]


@pytest.mark.parametrize(
    ("page", "count"), [("recipes", 6), ("policies", 1), ("guards", 1), ("labels", 1), ("budgets", 1)]
)
async def test_each_passes_its_own_tests(tmp_path, page, count):
    assert len(policies_in(page)) == count
    for text in policies_in(page):
        (tmp_path / "p.yaml").write_text(text)
        ran = await cli("policy", "test", tmp_path / "p.yaml")
        assert (ran.status, ran.err) == (0, ""), ran.out


@pytest.mark.parametrize("text", policies_in("recipes"), ids=range(6))
async def test_a_running_gateway_does_what_a_recipes_tests_expect(serve, puppet, clock, text):
    policy, tools = YAML(typ="safe").load(text), {}
    for each in policy["tests"]:
        upstream, name = each["tool"].split("__")
        tools.setdefault(upstream, {})[name] = tool(name, annotations={"readOnlyHint": "read_only" in each})
    upstreams = {name: await puppet("modern", list(listed.values())) for name, listed in tools.items()}
    gateway = await serve(upstreams, policy, approvals={"hold": "1ms"})
    for number, each in enumerate(policy["tests"]):
        if "now" in each:
            clock.advance(datetime.fromisoformat(each["now"]).timestamp() - clock.now())
        client = gateway.wire(
            "modern", (await gateway.mint(principal=f"p{number}", **each.get("principal", {})))["key"]
        )
        for amount in each.get("used", {}).values():
            await client.call(each["tool"], amount=amount)
        await (
            await client.send("tools/call", {"name": each["tool"], "arguments": each.get("args", {})})
        ).last()
        event = (await gateway.events(principal=f"p{number}"))[-1]
        assert (
            OUTCOMES[event["code"] or {"ok": None}.get(event["outcome"], event["outcome"])] == each["expect"]
        ), each
        assert [noted["rule"] for noted in event["shadow"]] == each.get("expect_shadow", [])
