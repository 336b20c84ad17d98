"""A list as a file, streamed a page at a time."""

import asyncio
import codecs
import csv
import io
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from gateway.base.errors import RequestError
from gateway.console.browser import HEADERS
from gateway.console.pages.page import ConsolePage
from gateway.console.visit import Visit
from gateway.store.contract import StoreError

FORMATS = {"csv": "text/csv", "jsonl": "application/x-ndjson"}
SLICE = 500
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


async def export(
    page: ConsolePage, request: web.Request, visit: Visit, still_signed_in: Callable[[], Awaitable[bool]]
) -> web.StreamResponse:
    kind = request.match_info["format"]
    assert page.export is not None
    query, columns = await page.export.query(visit), page.export.columns
    encode = partial(_csv, columns) if kind == "csv" else _lines
    listed = await visit.call(page.needs, **query, limit=SLICE)
    own = {
        "Content-Type": f"{FORMATS[kind]}; charset=utf-8",
        "Content-Disposition": f'attachment; filename="{page.template}.{kind}"',
    }
    response = web.StreamResponse(headers=HEADERS | own)
    try:
        await response.prepare(request)
        if kind == "csv":  # without the mark, Excel misreads anything but ASCII
            await response.write(codecs.BOM_UTF8 + f"{','.join(columns)}\r\n".encode())
        while True:
            await response.write(await asyncio.to_thread(encode, listed.items))
            if listed.next_cursor is None:
                return response
            if not await still_signed_in():
                break
            listed = await visit.call(page.needs, **query, limit=SLICE, cursor=listed.next_cursor)
    except (StoreError, RequestError, ConnectionError):
        pass
    if request.transport is not None:  # so that the browser reports a failure, not a shorter file
        request.transport.abort()
    return response


def _lines(items: list[Any]) -> bytes:
    return b"".join(msgspec.json.format(msgspec.json.encode(item), indent=-1) + b"\n" for item in items)


def _csv(columns: tuple[str, ...], items: list[Any]) -> bytes:
    text = io.StringIO()
    rows = ([_cell(getattr(item, name)) for name in columns] for item in items)
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless a quote goes first."""
    if isinstance(value, msgspec.Raw | tuple | dict):
        value = msgspec.json.encode(value).decode(errors="replace")
    value = msgspec.to_builtins(value)
    risky = isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value[:1].isspace())
    return f"'{value}" if risky else value
