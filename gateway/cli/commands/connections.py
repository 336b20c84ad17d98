"""`mcp-gateway connections`."""

import sys
from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list, print_one

app = typer.Typer(no_args_is_help=True, help="See, set and remove your own accounts at upstreams.")

Upstream = Annotated[str, typer.Argument(help="The upstream's name.")]
Whose = Annotated[str | None, typer.Option(help="For an admin: another's, such as a service agent's.")]
# Without its other name, --token, which would be taken for the upstream's.
OnlyKey = Annotated[
    str | None, typer.Option("--key", envvar="MCP_GATEWAY_KEY", help="Your key for the gateway.")
]
_COLUMNS = ("upstream", "principal", "status", "scopes", "connected_at", "url")


@app.command("list")
def list_connections(
    principal: Whose = None,
    limit: Limit = 1000,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show what you can connect, and what you have."""
    print_list(
        GatewayAccess(config, url, key), json, "GET /v1/connections", _COLUMNS, limit, principal=principal
    )


@app.command("set")
def set_token(
    upstream: Upstream,
    principal: Whose = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: OnlyKey = None,
    json: Json = False,
) -> None:
    """Connect with a token, which is asked for or read from standard input. Exits with 1 if it fails."""
    token = typer.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read()
    body = {"token": token, "principal": principal}
    made = print_one(GatewayAccess(config, url, key), json, "PUT /v1/connections/{id}", upstream, body)
    if made["status"] == "rejected" or made["error"]:
        sys.exit("error: the token is saved, but the server does not work with it")


@app.command()
def remove(
    upstream: Upstream,
    principal: Whose = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Disconnect, and revoke the tokens at the provider where that can be done."""
    print_one(
        GatewayAccess(config, url, key),
        json,
        "POST /v1/connections/{id}/disconnect",
        upstream,
        {"principal": principal},
    )
