"""What `mcp-gateway keys create` does."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gateway.base.errors import RequestError
from gateway.base.escaping import visible
from gateway.cli.access import GatewayAccess
from gateway.cli.api_client import Client, run
from gateway.cli.output import print_record
from gateway.store.contract import StoreError

_UNKNOWN_OWNER = (
    "warning: nobody has had a key or token as '{}'. An agent's owner never changes, so if that is a "
    "mistake, revoke this key and give the agent another name"
)


def create_key(access: GatewayAccess, body: Mapping[str, Any], as_json: bool) -> None:
    async def create(client: Client) -> Any:
        key = await client.call("POST /v1/keys", body=body)
        if owner := body["owner"]:
            with suppress(RequestError, StoreError):  # the key must be shown whatever happens
                (known,) = await client.first(1, "GET /v1/principals", id=owner)
                if not known["has_had_credential"]:
                    print(_UNKNOWN_OWNER.format(visible(owner)), file=sys.stderr)
        return key

    print_record(run(access, create), as_json)
