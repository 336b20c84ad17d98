"""What `mcp-gateway tools` does."""

import sys
from collections.abc import Iterator, Mapping
from operator import methodcaller
from typing import Any

import typer

from gateway.base.escaping import spelled_out, visible
from gateway.catalog.pins.diff import differences, in_words
from gateway.catalog.pins.routes import MAX_ACCEPTED
from gateway.cli.access import GatewayAccess
from gateway.cli.api_client import run
from gateway.cli.output import print_json
from gateway.protocol.fields import raw

MAX_PENDING = 100_000


def show_changes(
    access: GatewayAccess, status: str | None, upstream: str | None, limit: int, as_json: bool
) -> None:
    changes = _changes(access, limit, status, upstream)
    if as_json:
        print_json({"items": changes})
    else:
        _print_diffs(changes)


def accept_changes(access: GatewayAccess, ids: list[str] | None, upstream: str | None, as_json: bool) -> None:
    """Without ids, all that are pending. On a terminal it asks first."""
    if not ids:
        changes = _changes(access, MAX_PENDING, "pending", upstream)
        ids = [change["id"] for change in changes]
        if not as_json:
            _print_diffs(changes)
            if ids and sys.stdin.isatty():
                typer.confirm(f"Accept {'this' if len(ids) == 1 else f'these {len(ids)}'}?", abort=True)
    done: dict[str, list[str]] = {"accepted": [], "superseded": []}
    for start in range(0, len(ids), MAX_ACCEPTED):
        body = {"ids": ids[start : start + MAX_ACCEPTED]}
        answer = run(access, methodcaller("call", "POST /v1/tool-changes/accept", None, body))
        done = {status: found + answer[status] for status, found in done.items()}
    if as_json:
        print_json(done)
    elif done["accepted"]:
        print(f"Accepted {', '.join(done['accepted'])}.")
    if done["superseded"]:
        sys.exit(f"error: not accepted, since the server has moved on: {', '.join(done['superseded'])}")


def _changes(access: GatewayAccess, limit: int, status: str | None, upstream: str | None) -> list[Any]:
    return run(
        access, lambda client: client.first(limit, "GET /v1/tool-changes", status=status, upstream=upstream)
    )


def _print_diffs(changes: list[Any]) -> None:
    for change in changes:
        print(*_lines(change), "", sep="\n")
    if not changes:
        print("There are none.", file=sys.stderr)


def _lines(change: Mapping[str, Any]) -> Iterator[str]:
    state = change["status"]
    if state == "pending":
        state += ", withheld" if change["withheld"] else ", already served"
    what = f"{change['kind']} {change['tool']}" if change["tool"] else f"instructions of {change['upstream']}"
    yield visible(f"{change['id']}  {what}: {change['change']} ({state})")
    if change["seen_by"]:
        yield visible(f"  in the list for {change['seen_by']}")
    if change["capabilities"]:
        yield visible(f"  seen by a client with {', '.join(change['capabilities'])}")
    if change["loosened"]:
        yield f"  LOOSENED: it now says that it {in_words(change['loosened'])}"
    fields = differences(raw(change["before"]), raw(change["after"]))
    if any(field.has_invisible for field in fields):
        yield "  It has invisible characters, shown like <\\u200b>"
    for field in fields:
        if field.path:
            yield f"  {visible(field.path)}"
        for sign, text in (("-", field.before), ("+", field.after)):
            if text is not None:
                shown = "".join(f"<{piece}>" if hidden else piece for piece, hidden in spelled_out(text))
                yield from (f"    {sign} {line}" for line in shown.split("\n"))
