"""Changes to what upstreams define, and accepting them."""

import asyncio

from gateway.catalog.pins.changes import ToolChange
from gateway.catalog.pins.diff import FieldDiff, Marked, differences
from gateway.console.pages.page import ConsolePage, FormResult, Values, counted
from gateway.console.visit import Visit


async def _changes(visit: Visit) -> Values:
    status = visit.query.get("status", "pending")
    changes = await visit.listed(
        "GET /v1/tool-changes", "upstream", status=None if status == "all" else status
    )
    return {"changes": changes, "status": status, "diffs": await asyncio.to_thread(_diffs, changes.items)}


def _diffs(changes: list[ToolChange]) -> dict[str, list[tuple[FieldDiff, Marked, Marked]]]:
    return {
        each.id: [(field, *field.marked()) for field in differences(each.before, each.after)]
        for each in changes
    }


async def _accept(visit: Visit) -> FormResult:
    change = await visit.act("POST /v1/tool-changes/{id}/accept")
    return FormResult(
        f"The change to {change.tool or f'the instructions of {change.upstream}'} was accepted."
    )


async def _accept_all(visit: Visit) -> FormResult:
    """Those that the page showed, and none that has come since."""
    done = await visit.call("POST /v1/tool-changes/accept", body={"ids": visit.form.get("ids", "").split()})
    text = f"Accepted {counted(len(done.accepted), 'change')}."
    if done.superseded:
        return FormResult(
            f"{text} {len(done.superseded)} more had been superseded, and stayed unaccepted.", "warn"
        )
    return FormResult(text)


PAGES = (
    ConsolePage(
        "/tool-changes",
        "tool_changes",
        "GET /v1/tool-changes",
        _changes,
        {"accept": _accept, "accept_all": _accept_all},
        "Changes",
    ),
)
