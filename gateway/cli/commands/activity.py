"""`mcp-gateway activity`."""

from typing import Annotated

import typer

from gateway.activity.events import Outcome
from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list

app = typer.Typer()
_COLUMNS = ("time", "principal", "tool", "outcome", "duration_ms", "rule")


@app.command()
def activity(
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Show the last ones, oldest first, and then each new one.")
    ] = False,
    principal: Annotated[str | None, typer.Option(help="Only this principal's.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only those of this <upstream>__<tool>.")] = None,
    outcome: Annotated[
        Outcome | None, typer.Option(case_sensitive=False, metavar="OUTCOME", help="Such as ok or denied.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="A time, or a duration such as 24h.")] = None,
    limit: Limit = 20,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show recorded tool calls. With --key through the gateway, or with -c from its store."""
    access = GatewayAccess(config, url, key, on_store=True)
    filters = {"principal": principal, "tool": tool, "outcome": outcome}
    if follow:
        from gateway.cli.actions.follow import run_follow

        run_follow(access, filters, since, limit, _COLUMNS, json)
    else:
        print_list(access, json, "GET /v1/activity", _COLUMNS, limit, since=since, **filters)
