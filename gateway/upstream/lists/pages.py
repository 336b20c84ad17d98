"""Reads every page of a list, since some clients never follow a cursor."""

from msgspec import Raw, Struct

from gateway.protocol.call import Call, Caller, Handler
from gateway.protocol.capabilities import CacheHints
from gateway.protocol.errors import METHOD_NOT_FOUND, PeerError
from gateway.protocol.fields import Fields, fields_of, opened, read
from gateway.upstream.errors import OutcomeUnknown, UpstreamError
from gateway.upstream.lists.listing import TEMPLATES, ListKind
from gateway.upstream.transports.http_client import is_outage

MAX_PAGES = 1000
MAX_ITEMS = 20_000
MAX_BYTES = 32 << 20
_NULL = Raw(b"null")  # how Go writes a list that it never added to


class Pages(Struct):
    items: list[Raw] = []
    hints: list[CacheHints] = []
    warning: str | None = None


async def read_pages(kind: ListKind, send: Handler, caller: Caller) -> Pages:
    asker = Caller(caller.principal, caller.version, caller.capabilities)
    pages, cursor, size = Pages(), None, 0
    followed: set[str] = set()
    earlier: dict[str | None, Raw] = {}  # by name
    while True:
        try:
            page = (await send(Call(asker, kind.method, fields_of(cursor=cursor)))).fields
            found = _items(kind, page)
        except (PeerError, UpstreamError) as error:
            # An empty cursor is a cursor (2026-07-28 pagination), but many servers mean "the end" by it.
            if cursor == "" and not (isinstance(error, UpstreamError) and is_outage(error)):
                return pages
            is_unknown = (
                error.code == METHOD_NOT_FOUND
                if isinstance(error, PeerError)
                else (error.status == 404 and kind is TEMPLATES)
            )
            if cursor is None and is_unknown:
                return pages  # many servers with resources have no templates
            raise
        following, size = read(page.get("nextCursor"), str), size + sum(map(len, found))
        if len(pages.hints) >= MAX_PAGES or len(pages.items) + len(found) > MAX_ITEMS or size > MAX_BYTES:
            raise OutcomeUnknown(f"lists more than {MAX_ITEMS} items, {MAX_PAGES} pages or {MAX_BYTES} bytes")
        if cursor is None and following is None:
            return Pages(found, [CacheHints.of(page)])
        named = [(read(opened(item).get(kind.key), str), item) for item in found]
        # A cursor may stay the same while its pages move on, so only their items show a loop.
        if all(name in earlier for name, _ in named) and (found or following in followed):
            if cursor and following is not None:
                pages.warning = f"Its {kind.method} repeats a page, so any further {kind.field} are missing"
            return pages
        pages.items += [item for name, item in named if earlier.get(name) != item]
        pages.hints.append(CacheHints.of(page))
        earlier.update(named)
        if (cursor := following) is None:
            return pages
        followed.add(cursor)


def _items(kind: ListKind, page: Fields) -> list[Raw]:
    found = [] if page.get(kind.field) == _NULL else read(page.get(kind.field), list[Raw])
    if found is None:
        raise OutcomeUnknown(f"answered {kind.method} without a list")
    return found
