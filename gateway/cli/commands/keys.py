"""`mcp-gateway keys`."""

from typing import Annotated, Any

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list, print_one

app = typer.Typer(
    no_args_is_help=True,
    help="Manage keys.\n\nWith --key or after `login`, through the running gateway. With -c, or with "
    "neither, on the store itself, which is how an admin who is locked out gets back in.",
)

KeyId = Annotated[str, typer.Argument(help="The key's id, from `keys list`.")]
ExpiresIn = Annotated[str | None, typer.Option(help="Such as 90d.")]
_COLUMNS = ("id", "principal", "kind", "roles", "last_four", "last_used_at", "expires_at", "created_at")


def _change(access: GatewayAccess, as_json: bool, route: str, key_id: str | None, **body: Any) -> None:
    print_one(access, as_json, route, key_id, body or None)


@app.command()
def create(
    principal: Annotated[str, typer.Argument(help="Whose key it is: a new or an existing id.")],
    kind: Annotated[
        str | None, typer.Option(help="user or agent.", show_default="agent with --owner")
    ] = None,
    owner: Annotated[str | None, typer.Option(help="An agent's user.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="Repeat for several.")] = None,
    role: Annotated[
        list[str] | None, typer.Option(help="admin, approver or auditor; repeat for several.")
    ] = None,
    expires_in: ExpiresIn = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Mint a key. It is shown only once."""
    from gateway.cli.actions.keys import create_key

    body = {
        "principal": principal,
        "kind": (kind or ("agent" if owner else "user")).lower(),
        "owner": owner,
        "groups": group or [],
        "roles": [name.lower() for name in role or ()],
        "expires_in": expires_in,
    }
    create_key(GatewayAccess(config, url, key, on_store=True), body, json)


@app.command("list")
def list_keys(
    search: Annotated[
        str | None, typer.Option(help="Words in the id, last four, principal, owner, groups or roles.")
    ] = None,
    limit: Limit = 1000,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show the keys, newest first."""
    print_list(
        GatewayAccess(config, url, key, on_store=True), json, "GET /v1/keys", _COLUMNS, limit, q=search
    )


@app.command()
def rotate(
    key_id: KeyId,
    overlap: Annotated[str, typer.Option(help="How long the old key goes on working.")] = "24h",
    expires_in: ExpiresIn = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Replace a key with a new one for the same principal."""
    route = "POST /v1/keys/{id}/rotate"
    _change(
        GatewayAccess(config, url, key, on_store=True),
        json,
        route,
        key_id,
        overlap=overlap,
        expires_in=expires_in,
    )


@app.command()
def expire(
    key_id: KeyId,
    expires_in: Annotated[str, typer.Option(help="Such as 7d; 0 is now.")] = "0",
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Set when a key expires."""
    _change(
        GatewayAccess(config, url, key, on_store=True),
        json,
        "POST /v1/keys/{id}/expire",
        key_id,
        expires_in=expires_in,
    )


@app.command()
def revoke(
    key_id: KeyId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Revoke a key, and end its open requests."""
    _change(GatewayAccess(config, url, key, on_store=True), json, "DELETE /v1/keys/{id}", key_id)
