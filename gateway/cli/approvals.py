"""`mcp-gateway approvals`."""

from typing import Annotated

import typer

from gateway.cli.options import Connection, Json, Key, Limit, MaybeConfig, Url

app = typer.Typer(
    no_args_is_help=True, help="Review and decide held calls. Needs an approver's key or token."
)

DecisionId = Annotated[str, typer.Argument(help="From `approvals list`, or from a receipt.")]
Reason = Annotated[
    str | None, typer.Option("--reason", "-r", help="Kept with your vote. A denial's goes to the agent.")
]
_COLUMNS = ("id", "status", "principal", "tool", "rule", "expires_at")


@app.command("list")
def list_decisions(
    status: Annotated[str, typer.Option(help="Such as denied or completed; or all.")] = "pending_approval",
    limit: Limit = 100,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show the calls that wait for a decision, newest first."""
    from gateway.cli.client import run
    from gateway.cli.output import print_rows

    wanted = {"all": None, "pending": "pending_approval"}.get(status.lower(), status.lower())
    found = run(
        Connection(config, url, key), lambda client: client.first(limit, "GET /v1/decisions", status=wanted)
    )
    print_rows(found, _COLUMNS, json, "There are no such decisions.")


@app.command()
def show(
    decision_id: DecisionId, config: MaybeConfig = None, url: Url = None, key: Key = None, json: Json = False
) -> None:
    """Show one, with its complete arguments."""
    _show(Connection(config, url, key), json, "GET /v1/decisions/{id}", decision_id)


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
    _show(
        Connection(config, url, key), json, "POST /v1/decisions/{id}/approve", decision_id, {"reason": reason}
    )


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
    _show(Connection(config, url, key), json, "POST /v1/decisions/{id}/deny", decision_id, {"reason": reason})


def _show(connection: Connection, as_json: bool, route: str, decision_id: str, body: object = None) -> None:
    from gateway.cli.client import run
    from gateway.cli.output import print_record

    print_record(run(connection, lambda client: client.call(route, decision_id, body)), as_json)
