"""Counts towards earned trust."""

from gateway.console.pages.page import ConsolePage, FormResult, Values
from gateway.console.visit import Visit


async def _trust(visit: Visit) -> Values:
    return {"counts": await visit.listed("GET /v1/trust")}


async def _reset(visit: Visit) -> FormResult:
    await visit.act("DELETE /v1/trust/{id}")
    return FormResult("The count is back at zero.")


PAGES = (ConsolePage("/trust", "trust", "GET /v1/trust", _trust, {"reset": _reset}, "Trust"),)
