"""What agents have remembered."""

from gateway.console.names import id_for, known_principals
from gateway.console.pages.page import ConsolePage, FormResult, Values
from gateway.console.visit import Visit

_FILTERS = ("q", "owner", "scope", "tag")


async def _memories(visit: Visit) -> Values:
    owner = visit.query.get("owner") and id_for(visit.query["owner"], await known_principals(visit))
    memories = await visit.listed("GET /v1/memories", *_FILTERS, owner=owner)
    return {"memories": memories, "is_filtered": bool(visit.given(*_FILTERS))}


async def _erase(visit: Visit) -> FormResult:
    await visit.act("DELETE /v1/memories/{id}")
    return FormResult("The memory is erased.")


PAGES = (ConsolePage("/memories", "memories", "GET /v1/memories", _memories, {"delete": _erase}, "Memories"),)
