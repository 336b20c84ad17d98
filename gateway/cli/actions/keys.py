"""What `mcp-gateway keys create` does."""

import sys
from collections.abc import Mapping
from typing import Any

import typer

from gateway.auth.keys import SERVICE_AGENT_NOTE
from gateway.base.escaping import visible
from gateway.cli.access import GatewayAccess
from gateway.cli.api_client import ApiClient, run
from gateway.cli.output import print_record

_UNKNOWN_OWNER = (
    "warning: nobody has had a key or token as '{}', and an agent's owner can never be changed. "
    "Disabling a person stops only the agents of their id, which `people list` shows"
)


def create_key(access: GatewayAccess, body: Mapping[str, Any], as_json: bool) -> None:
    async def is_new_agent_of_nobody(client: ApiClient) -> bool:
        agents, owners = [
            await client.first(1, "GET /v1/principals", id=body[name]) for name in ("principal", "owner")
        ]
        return not agents and not any(each["has_had_credential"] for each in owners)

    if body["owner"] and run(access, is_new_agent_of_nobody):
        print(_UNKNOWN_OWNER.format(visible(body["owner"])), file=sys.stderr)
        if sys.stdin.isatty() and sys.stdout.isatty() and not as_json:
            typer.confirm("Create it all the same?", abort=True, err=True)
    print_record(run(access, lambda client: client.call("POST /v1/keys", body=body)), as_json)
    if body["owner"]:
        note = SERVICE_AGENT_NOTE.format(agent=body["principal"], owner=body["owner"])
        print(f"note: {visible(note)}", file=sys.stderr)
