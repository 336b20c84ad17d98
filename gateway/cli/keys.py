"""`mcp-gateway keys`."""

from typing import Annotated, Any

import typer

from gateway.cli.options import Connection, Json, Key, Limit, MaybeConfig, Url

app = typer.Typer(
    no_args_is_help=True,
    help="Manage keys.\n\nWith --key, through the running gateway. With -c, or with no key, on the store "
    "itself, which is how an admin who is locked out gets back in.",
)

KeyId = Annotated[str, typer.Argument(help="The key's id, from `keys list`.")]
ExpiresIn = Annotated[str | None, typer.Option(help="Such as 90d.")]
_COLUMNS = ("id", "principal", "kind", "roles", "last_four", "last_used_at", "expires_at")


def _run(connection: Connection, work: Any) -> Any:
    from gateway.auth.keys import Keys
    from gateway.auth.routes import auth_routes
    from gateway.cli.client import run

    return run(connection, work, lambda _, *parts: auth_routes(Keys(*parts)))


def _change(connection: Connection, as_json: bool, route: str, key_id: str | None, **body: Any) -> None:
    from gateway.cli.output import print_record

    answer = _run(connection, lambda client: client.call(route, key_id, body or None))
    print_record(answer or {"revoked": key_id}, as_json)


@app.command()
def create(
    principal: Annotated[str, typer.Argument(help="Whose key it is: a new or an existing id.")],
    kind: Annotated[
        str | None, typer.Option(help="user or agent.", show_default="agent with --owner")
    ] = None,
    owner: Annotated[str | None, typer.Option(help="An agent's user.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="Repeat for several.")] = None,
    role: Annotated[list[str] | None, typer.Option(help="admin or approver; repeat for both.")] = None,
    expires_in: ExpiresIn = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Mint a key. It is shown only once."""
    _change(
        Connection(config, url, key),
        json,
        "POST /v1/keys",
        None,
        principal=principal,
        kind=(kind or ("agent" if owner else "user")).lower(),
        owner=owner,
        groups=group or [],
        roles=[name.lower() for name in role or ()],
        expires_in=expires_in,
    )


@app.command("list")
def list_keys(
    limit: Limit = 1000, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Show the keys, newest first."""
    from gateway.cli.output import print_rows

    keys = _run(Connection(config, url, key), lambda client: client.first(limit, "GET /v1/keys"))
    print_rows(keys, _COLUMNS, json, "There are no keys.")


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
    _change(Connection(config, url, key), json, route, key_id, overlap=overlap, expires_in=expires_in)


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
    _change(Connection(config, url, key), json, "POST /v1/keys/{id}/expire", key_id, expires_in=expires_in)


@app.command()
def revoke(
    key_id: KeyId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Revoke a key, and end its open requests."""
    _change(Connection(config, url, key), json, "DELETE /v1/keys/{id}", key_id)
