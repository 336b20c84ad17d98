"""`mcp-gateway labels`."""

from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_one

app = typer.Typer(no_args_is_help=True, help="See what agents have been exposed to, and clear that.")


@app.command("list")
def list_labels(
    limit: Limit = 100, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Show each label, and the calls that gave it."""
    from gateway.cli.api_client import run
    from gateway.cli.output import print_rows

    found = run(GatewayAccess(config, url, key), lambda client: client.first(limit, "GET /v1/labels"))
    rows = [
        each | label | {"label": label["name"], "from": list({s["name"]: None for s in label["sources"]})}
        for each in found
        for label in each["labels"]
    ]
    print_rows(found if json else rows, ("principal", "label", "expires_at", "from"), json, "There are none.")


@app.command()
def clear(
    principal: Annotated[str, typer.Argument(help="Yourself or an agent of yours; for an admin, anyone.")],
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Take all labels off a principal. Do it once its conversation is over."""
    print_one(GatewayAccess(config, url, key), json, "DELETE /v1/labels/{id}", principal)
