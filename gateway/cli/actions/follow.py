"""What `mcp-gateway activity --follow` does."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gateway.base.errors import RequestError
from gateway.cli.access import GatewayAccess
from gateway.cli.api_client import ApiClient, run
from gateway.cli.output import print_line
from gateway.http.errors import as_http_error
from gateway.store.contract import StoreError

POLL_SECONDS = 0.5
MAX_AT_ONCE = 100_000
_ROUTE = "GET /v1/activity"
_WIDTHS = (20, 16, 32, 16, 11, 16, 20, 0)


def run_follow(
    access: GatewayAccess,
    filters: Mapping[str, Any],
    since: str | None,
    limit: int,
    columns: Sequence[str],
    as_json: bool,
) -> None:
    async def follow(client: ApiClient) -> None:
        newest = await client.first(1, _ROUTE, **filters)
        events, down = await client.first(limit, _ROUTE, since=since, **filters), False
        widths = dict.fromkeys(columns, 0) | dict(zip(columns, _WIDTHS, strict=False))
        if not as_json:
            print_line({column: column for column in columns}, widths, False)
        while True:
            for event in reversed(events):
                print_line(event, widths, as_json)
            newest, events = events[:1] or newest, []
            await asyncio.sleep(POLL_SECONDS)
            try:
                events, down = await _after(client, newest[0]["id"] if newest else None, filters), False
            except (RequestError, StoreError) as error:
                if isinstance(error, RequestError) and as_http_error(error).status < 429:
                    raise
                if not down:
                    print("The gateway does not answer; still trying", file=sys.stderr)
                down = True

    with suppress(KeyboardInterrupt):
        run(access, follow)


async def _after(client: ApiClient, last: str | None, filters: Mapping[str, Any]) -> list[Any]:
    """Events come newest first in the order they were stored, so all those before `last` are new."""
    events = []
    if [event["id"] for event in await client.first(1, _ROUTE, **filters)] != [last]:
        async for event in client.items(_ROUTE, **filters):
            if event["id"] == last:
                break
            events.append(event)
            if len(events) == MAX_AT_ONCE:
                print(f"More than {MAX_AT_ONCE:,} events behind; some are skipped", file=sys.stderr)
                break
    return events
