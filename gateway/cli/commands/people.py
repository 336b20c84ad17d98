"""`mcp-gateway people`."""

from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list, print_one

app = typer.Typer(
    no_args_is_help=True,
    help="See people, and stop one who has left.\n\nThrough the running gateway, or with -c on its store.",
)

PersonId = Annotated[str, typer.Argument(help="The person's id, from `people list`.")]
_COLUMNS = ("id", "name", "email", "groups", "roles", "agents", "confirmed_at", "has_credential", "disabled")


@app.command("list")
def list_people(
    search: Annotated[str | None, typer.Option(help="Words in the id, name or email.")] = None,
    limit: Limit = 1000,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show everyone who has signed in, or has had a key or token."""
    print_list(
        GatewayAccess(config, url, key, on_store=True), json, "GET /v1/people", _COLUMNS, limit, q=search
    )


@app.command()
def disable(
    person: PersonId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Stop a person, with their agents, sign-ins, clients, held calls and handlers."""
    print_one(GatewayAccess(config, url, key, on_store=True), json, "POST /v1/people/{id}/disable", person)


@app.command()
def enable(
    person: PersonId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Let a person back in. Their keys work again, and their clients have to sign in anew."""
    print_one(GatewayAccess(config, url, key, on_store=True), json, "POST /v1/people/{id}/enable", person)
