"""`mcp-gateway audit`."""

from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list

app = typer.Typer()
_COLUMNS = ("time", "actor", "action", "target", "details")


@app.command()
def audit(
    actor: Annotated[str | None, typer.Option(help="Only this principal's changes.")] = None,
    action: Annotated[
        str | None, typer.Option(help="Such as key.created, or key.* for all of that kind.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="A time, or a duration such as 24h.")] = None,
    until: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    limit: Limit = 50,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show who changed what. Through the running gateway, or with -c from its store."""
    filters = {"actor": actor, "action": action, "since": since, "until": until}
    print_list(
        GatewayAccess(config, url, key, on_store=True), json, "GET /v1/audit", _COLUMNS, limit, **filters
    )
