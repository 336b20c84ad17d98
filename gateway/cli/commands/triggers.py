"""`mcp-gateway triggers`."""

from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list, print_one

app = typer.Typer(no_args_is_help=True, help="See webhook deliveries, and replay the dead ones.")

HandlerId = Annotated[str | None, typer.Option(help="Only this handler's.")]


@app.command("list")
def list_triggers(
    status: Annotated[
        str | None, typer.Option(help="pending, delivered, completed, reversed or dead.")
    ] = None,
    handler: HandlerId = None,
    limit: Limit = 100,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show triggers, newest first."""
    columns = ("id", "status", "type", "action", "handler_id", "failures", "created_at")
    print_list(
        GatewayAccess(config, url, key),
        json,
        "GET /v1/triggers",
        columns,
        limit,
        status=status and status.lower(),
        handler_id=handler,
    )


@app.command()
def show(
    trigger_id: Annotated[str, typer.Argument(help="From `triggers list`.")],
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show one, with each attempt."""
    print_one(GatewayAccess(config, url, key), json, "GET /v1/triggers/{id}", trigger_id)


@app.command()
def replay(
    trigger_id: Annotated[str | None, typer.Argument(help="A dead or pending trigger.")] = None,
    since: Annotated[
        str | None, typer.Option(help="Instead: all that died since a time, or a duration such as 24h.")
    ] = None,
    handler: HandlerId = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Deliver triggers again now, under their old idempotency keys."""
    if (trigger_id is None) == (since is None):
        raise typer.BadParameter("give either a trigger's id or --since")
    if trigger_id is None:
        print_one(
            GatewayAccess(config, url, key),
            json,
            "POST /v1/triggers/replay",
            None,
            {"since": since, "handler_id": handler},
        )
    else:
        print_one(GatewayAccess(config, url, key), json, "POST /v1/triggers/{id}/replay", trigger_id)
