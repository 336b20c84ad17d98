"""`mcp-gateway handlers`."""

from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, MaybeConfig, Url
from gateway.cli.commands.rest import print_list, print_one

app = typer.Typer(no_args_is_help=True, help="Manage the URLs that get webhooks.")

HandlerId = Annotated[str, typer.Argument(help="From `handlers list`.")]


@app.command()
def register(
    destination: Annotated[str, typer.Argument(metavar="URL", help="Where deliveries go.")],
    action: Annotated[
        list[str] | None, typer.Option(help="An action that it carries out; repeat for several.")
    ] = None,
    event: Annotated[
        list[str] | None,
        typer.Option(
            help="decision.created, decision.resolved, tool.changed, tool_call.completed or trigger.dead."
        ),
    ] = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Register a handler. Its secret is shown only once."""
    body = {"url": destination, "actions": action or [], "events": event or []}
    print_one(GatewayAccess(config, url, key), json, "POST /v1/handlers", None, body)


@app.command("list")
def list_handlers(config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False) -> None:
    """Show the handlers."""
    columns = ("id", "url", "actions", "events", "owner", "disabled_at", "dead_letters")
    print_list(GatewayAccess(config, url, key), json, "GET /v1/handlers", columns, 1000)


@app.command()
def rotate(
    handler_id: HandlerId,
    overlap: Annotated[str, typer.Option(help="How long the old secret signs too.")] = "24h",
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Give a handler a new secret."""
    print_one(
        GatewayAccess(config, url, key),
        json,
        "POST /v1/handlers/{id}/rotate",
        handler_id,
        {"overlap": overlap},
    )


@app.command()
def enable(
    handler_id: HandlerId,
    replay: Annotated[bool, typer.Option("--replay", help="Also send it its dead letters.")] = False,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Deliver again to a handler that answered 410."""
    print_one(
        GatewayAccess(config, url, key), json, "POST /v1/handlers/{id}/enable", handler_id, {"replay": replay}
    )


@app.command()
def remove(
    handler_id: HandlerId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Remove a handler. Its pending triggers die."""
    print_one(GatewayAccess(config, url, key), json, "DELETE /v1/handlers/{id}", handler_id)
