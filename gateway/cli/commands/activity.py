"""`mcp-gateway activity`."""

from typing import Annotated, get_args

import typer

from gateway.activity.events import Outcome
from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list

app = typer.Typer()
_COLUMNS = ("time", "principal", "tool", "outcome", "duration_ms", "rule", "code", "error")


def _outcomes(given: list[str] | None) -> list[str]:
    names = [name.lower() for each in given or () for name in each.split(",")]
    if not set(names) <= set(get_args(Outcome)):
        raise typer.BadParameter(f"use any of {', '.join(get_args(Outcome))}")
    return names


@app.command()
def activity(
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Show the last ones, oldest first, and then each new one.")
    ] = False,
    principal: Annotated[str | None, typer.Option(help="Only this principal's.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this user's, and their agents'.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only those of this <upstream>__<tool>, or glob.")] = None,
    upstream: Annotated[str | None, typer.Option(help="Only this upstream's.")] = None,
    rule: Annotated[str | None, typer.Option(help="Only those that this rule decided.")] = None,
    shadow: Annotated[
        str | None, typer.Option(help="Only those that this shadow rule matched; or *.")
    ] = None,
    guard: Annotated[str | None, typer.Option(help="Only those on which this guard fired; or *.")] = None,
    outcome: Annotated[
        list[str] | None, typer.Option(help="Such as ok or denied; repeat for several.", callback=_outcomes)
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed or were refused.")] = False,
    since: Annotated[str | None, typer.Option(help="A time, or a duration such as 24h.")] = None,
    until: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    limit: Limit = 20,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show recorded tool calls. With --key through the gateway, or with -c from its store."""
    access = GatewayAccess(config, url, key, on_store=True)
    filters = {
        "principal": principal,
        "owner": owner,
        "tool": tool,
        "upstream": upstream,
        "rule": rule,
        "shadow": shadow,
        "guard": guard,
        "outcome": ",".join(outcome or ()) or None,
        "failed": "true" if failed else None,
        "until": until,
    }
    columns = (*_COLUMNS, *["shadow"] * bool(shadow), *["guards"] * bool(guard))
    if follow:
        from gateway.cli.actions.follow import run_follow

        run_follow(access, filters, since, limit, columns, json)
    else:
        print_list(access, json, "GET /v1/activity", columns, limit, since=since, **filters)
