"""`mcp-gateway tools`."""

from typing import Annotated, Literal

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url

app = typer.Typer(
    no_args_is_help=True,
    help="Review changes to servers' tools, prompts and instructions.\n\nThrough the running gateway.",
)

Upstream = Annotated[str | None, typer.Option(help="Only this server's.")]


@app.command()
def changes(
    status: Annotated[
        Literal["pending", "accepted", "superseded", "all"], typer.Option(case_sensitive=False)
    ] = "pending",
    upstream: Upstream = None,
    limit: Limit = 1000,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show each change, with what differs from its pin."""
    from gateway.cli.actions.tool_changes import show_changes

    show_changes(GatewayAccess(config, url, key), None if status == "all" else status, upstream, limit, json)


@app.command()
def accept(
    ids: Annotated[list[str] | None, typer.Argument(help="From `tools changes`.")] = None,
    every: Annotated[
        bool,
        typer.Option(
            "--all", help="Show all that are pending, and accept those. Only a terminal is asked first."
        ),
    ] = False,
    upstream: Upstream = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Pin exactly the versions in these changes."""
    from gateway.cli.actions.tool_changes import accept_changes

    if bool(ids) == every or (upstream and not every):
        raise typer.BadParameter("give either the ids of changes, or --all and perhaps --upstream.")
    accept_changes(GatewayAccess(config, url, key), ids, upstream, json)
