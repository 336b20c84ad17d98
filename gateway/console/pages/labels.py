"""What principals have been exposed to."""

from gateway.console.pages.page import ConsolePage, FormResult, Values
from gateway.console.visit import Visit


async def _labels(visit: Visit) -> Values:
    return {"exposures": await visit.listed("GET /v1/labels")}


async def _clear(visit: Visit) -> FormResult:
    await visit.act("DELETE /v1/labels/{id}")
    return FormResult("The labels were cleared.")


PAGES = (ConsolePage("/labels", "labels", "GET /v1/labels", _labels, {"clear": _clear}, "Labels"),)
