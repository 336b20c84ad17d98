"""`mcp-gateway approvals`."""

from typing import Annotated, Any

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, Limit, MaybeConfig, Url
from gateway.cli.commands.rest import print_list, print_one

app = typer.Typer(
    no_args_is_help=True, help="Review and decide held calls. Needs an approver's key or token."
)

DecisionId = Annotated[str, typer.Argument(help="From `approvals list`, or from a receipt.")]
Reason = Annotated[
    str | None, typer.Option("--reason", "-r", help="Kept with your vote. A denial's goes to the agent.")
]
_COLUMNS = ("id", "status", "principal", "tool", "rule", "expires_at", "outcome")


@app.command("list")
def list_decisions(
    status: Annotated[str, typer.Option(help="Such as denied or completed; or all.")] = "pending_approval",
    failed: Annotated[
        bool, typer.Option("--failed", help="Instead: those that ran and gave an error.")
    ] = False,
    limit: Limit = 100,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show the calls that wait for a decision, newest first."""
    wanted = {"all": None, "pending": "pending_approval"}.get(status.lower(), status.lower())
    query = {"failed": "true"} if failed else {"status": wanted}
    print_list(GatewayAccess(config, url, key), json, "GET /v1/decisions", _COLUMNS, limit, **query)


@app.command()
def show(
    decision_id: DecisionId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Show one, with its complete arguments."""
    access = GatewayAccess(config, url, key)
    _say_if_uncollected(print_one(access, json, "GET /v1/decisions/{id}", decision_id), json)


@app.command()
def approve(
    decision_id: DecisionId,
    reason: Reason = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Let a held call run."""
    access, route = GatewayAccess(config, url, key), "POST /v1/decisions/{id}/approve"
    _say_if_uncollected(print_one(access, json, route, decision_id, {"reason": reason}), json)


@app.command()
def deny(
    decision_id: DecisionId,
    reason: Reason = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Refuse a held call."""
    print_one(
        GatewayAccess(config, url, key), json, "POST /v1/decisions/{id}/deny", decision_id, {"reason": reason}
    )


def _say_if_uncollected(decision: dict[str, Any], as_json: bool) -> None:
    if decision["status"] == "approved" and not as_json:
        typer.echo("It has not run yet. It runs when its requester collects it.", err=True)
