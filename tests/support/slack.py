from tests.support.harness import ADMIN

RULE = {"name": "big", "tools": ["up__echo"], "effect": "approve", "reason": "It is big."}


async def is_sent(gateway):
    """Whether no message is still to be posted or updated."""
    headers = {"Authorization": f"Bearer {ADMIN}"}
    async with gateway.http.request("GET", f"{gateway.url}/metrics", headers=headers) as response:
        return "\nmcp_gateway_slack_backlog 0" in await response.text()
