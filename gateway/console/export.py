"""Activity as a file, streamed a page at a time."""

import asyncio
import codecs
import csv
import io
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from gateway.activity.events import Event
from gateway.console.browser import HEADERS
from gateway.console.pages.activity import activity_query
from gateway.console.visit import Visit
from gateway.store.contract import StoreError

FORMATS = {"csv": "text/csv", "jsonl": "application/x-ndjson"}
SLICE = 500
_COLUMNS = [name for name in Event.__struct_fields__ if name != "facts"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


async def export_activity(
    request: web.Request, visit: Visit, still_signed_in: Callable[[], Awaitable[bool]]
) -> web.StreamResponse:
    kind = request.match_info["format"]
    query = await activity_query(visit)
    page = await visit.call("GET /v1/activity", **query, limit=SLICE)
    own = {
        "Content-Type": f"{FORMATS[kind]}; charset=utf-8",
        "Content-Disposition": f'attachment; filename="activity.{kind}"',
    }
    response = web.StreamResponse(headers=HEADERS | own)
    try:
        await response.prepare(request)
        if kind == "csv":  # without the mark, Excel misreads anything but ASCII
            await response.write(codecs.BOM_UTF8 + f"{','.join(_COLUMNS)}\r\n".encode())
        while True:
            await response.write(await asyncio.to_thread(_csv if kind == "csv" else _lines, page.items))
            if page.next_cursor is None:
                return response
            if not await still_signed_in():
                break
            page = await visit.call("GET /v1/activity", **query, limit=SLICE, cursor=page.next_cursor)
    except (StoreError, ConnectionError):
        pass
    if request.transport is not None:  # so that the browser reports a failure, not a shorter file
        request.transport.abort()
    return response


def _lines(events: list[Event]) -> bytes:
    return b"".join(msgspec.json.format(msgspec.json.encode(event), indent=-1) + b"\n" for event in events)


def _csv(events: list[Event]) -> bytes:
    text = io.StringIO()
    rows = ([_cell(getattr(event, name)) for name in _COLUMNS] for event in events)
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless a quote goes first."""
    if isinstance(value, msgspec.Raw | tuple):
        value = msgspec.json.encode(value).decode(errors="replace")
    value = msgspec.to_builtins(value)
    risky = isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value[:1].isspace())
    return f"'{value}" if risky else value
