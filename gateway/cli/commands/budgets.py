"""`mcp-gateway budgets`."""

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list

app = typer.Typer()
_COLUMNS = ("budget", "by", "holder", "used", "limit", "left", "renews_at")


@app.command()
def budgets(
    limit: Limit = 100, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Show how much of each budget is used."""
    print_list(GatewayAccess(config, url, key), json, "GET /v1/budgets", _COLUMNS, limit)
