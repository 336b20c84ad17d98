"""`/v1/memories`. Here an admin sees everyone's, to export and erase them; through the tools nobody does."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import structlog
from msgspec import Meta, Struct

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import ADMINS, Route
from gateway.api.search import Words, has_words
from gateway.base.clock import Clock
from gateway.base.errors import InvalidRequest
from gateway.base.principal import Principal
from gateway.memory.entries import Memory, Scope, list_index
from gateway.memory.exposure import expose
from gateway.memory.memories import MAX_LINKS, MAX_TAGS, Memories, check_text, new_id, owner_of
from gateway.policy.labels import Labels
from gateway.policy.model import LABEL_NAME

log = structlog.get_logger()

MAX_IMPORTED = 200  # by one request
Tags = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=100)], ...], Meta(max_length=MAX_TAGS)]
Links = Annotated[
    tuple[Annotated[str, Meta(max_length=100)], ...],
    Meta(max_length=MAX_LINKS, description="Ids of related memories."),
]
Moment = Annotated[datetime, Meta(tz=True)]


class MemoryQuery(PageQuery):
    owner: str | None = None
    scope: Scope | None = None
    tag: str | None = None
    q: Words = ""


class Portable(Struct, forbid_unknown_fields=True):
    """A line of an export. Only the text and its owner are needed."""

    memory: str
    owner: str
    id: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,100}$")] | None = None
    scope: Scope = "private"
    tags: Tags = ()
    links: Links = ()
    author: Annotated[str, Meta(max_length=200)] | None = None
    version: Annotated[int, Meta(ge=1, le=1 << 53)] = 1
    created_at: Moment | None = None
    updated_at: Moment | None = None
    labels: Annotated[tuple[Annotated[str, Meta(pattern=LABEL_NAME)], ...], Meta(max_length=100)] = ()

    def check(self) -> None:
        check_text(self.memory)
        if flaw := Principal(self.owner).flaw():
            raise InvalidRequest(f"owner: {flaw[1]}")
        if (self.created_at and self.created_at.year < 1971) or not (self.id or "").isprintable():
            raise InvalidRequest("created_at or id is out of range")


class Import(Struct, forbid_unknown_fields=True):
    items: Annotated[list[Portable], Meta(max_length=MAX_IMPORTED)]


class Imported(Struct):
    imported: int
    skipped: int  # because the id or the text is there already


async def page_of(
    memories: Memories, caller: Principal, query: MemoryQuery, *, as_admin: bool
) -> Listed[Memory]:
    scopes: list[Scope] = [query.scope] if query.scope else ["private", "shared"]
    groups: list[tuple[str | None, Scope | None]] = [(query.owner, scope) for scope in scopes]
    if not as_admin:
        own = owner_of(caller)
        groups = [(query.owner, "shared")] if "shared" in scopes else []
        groups += [(own, "private")] if "private" in scopes and query.owner in (None, own) else []
    elif query.owner is None:
        groups = [(None, query.scope)]
    indexes = [list_index(owner, scope, query.tag) for owner, scope in groups]
    found, position = await memories.entries.records.newest(
        indexes, query.limit, query.position(), lambda stored: has_words(query.q, [stored.entry.searchable])
    )
    return listed([stored.entry for stored in found], position)


def memory_routes(memories: Memories, labels: Labels | None, clock: Clock) -> list[Route]:
    async def release(caller: Principal, entries: Sequence[Memory]) -> None:
        """A user who reads them here, as in the console, is no model."""
        if labels is not None and caller.kind == "agent":
            await expose(labels, caller, entries)

    async def list_memories(caller: Principal, query: MemoryQuery) -> Listed[Memory]:
        """The caller's memories and the shared ones. An admin sees all. `q` looks in text and tags."""
        page = await page_of(memories, caller, query, as_admin=caller.is_admin)
        await release(caller, page.items)
        return page

    async def get_memory(caller: Principal, id: str) -> Memory:
        """One memory."""
        await release(caller, [entry := await memories.get(caller, id, as_admin=caller.is_admin)])
        return entry

    async def delete_memory(caller: Principal, id: str) -> None:
        """Erase a memory."""
        await memories.delete(caller, id, as_admin=caller.is_admin)
        log.info("memory erased", id=id, by=caller.id)

    async def import_memories(caller: Principal, body: Import) -> Imported:
        """Add memories as they are, with their ids, owners and times."""
        entries, added = [], 0
        for item in body.items:
            item.check()
            created = item.created_at or clock.moment()
            known: dict[str, Any] = {
                "id": item.id or new_id(),
                "author": item.author or item.owner,
                "created_at": created,
                "updated_at": item.updated_at or created,
            }
            entries.append(Memory(**msgspec.structs.asdict(item) | known))
        for owner, own in groupby(sorted(entries, key=attrgetter("owner")), attrgetter("owner")):
            added += await memories.restore(owner, list(own))
        return Imported(added, len(entries) - added)

    return [
        Route("GET", "/v1/memories", list_memories),
        Route("POST", "/v1/memories/import", import_memories, roles=ADMINS),
        Route("GET", "/v1/memories/{id}", get_memory),
        Route("DELETE", "/v1/memories/{id}", delete_memory),
    ]
