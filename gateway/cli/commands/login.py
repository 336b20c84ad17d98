"""`mcp-gateway login`, `logout` and `whoami`."""

import os
from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, MaybeConfig, Url
from gateway.cli.commands.rest import print_one

app = typer.Typer()


@app.command()
def login(
    browser: Annotated[bool, typer.Option(help="On a terminal, open the page in your browser.")] = True,
    config: MaybeConfig = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Sign in as yourself, with your roles. Other commands then need no key and no URL."""
    from gateway.cli.actions.login import run_login

    run_login(GatewayAccess(config, url, os.environ.get("MCP_GATEWAY_KEY")), browser, json)


@app.command()
def logout(config: MaybeConfig = None, url: Url = None) -> None:
    """Revoke and delete the tokens from `login`."""
    from gateway.cli.actions.login import run_logout

    run_logout(GatewayAccess(config, url, None))


@app.command()
def whoami(config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False) -> None:
    """Show who the gateway takes you for."""
    print_one(GatewayAccess(config, url, key), json, "GET /v1/whoami")
