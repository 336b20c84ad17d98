"""People, and disabling one who has left."""

from gateway.console.pages.page import ConsolePage, FormResult, Values
from gateway.console.visit import Visit


async def _people(visit: Visit) -> Values:
    return {"everyone": await visit.listed("GET /v1/people", "q")}


async def _disable(visit: Visit) -> FormResult:
    person = await visit.act("POST /v1/people/{id}/disable")
    return FormResult(
        f"{person.name or person.id} was disabled, with all their agents, clients and held calls."
    )


async def _enable(visit: Visit) -> FormResult:
    person = await visit.act("POST /v1/people/{id}/enable")
    return FormResult(
        f"{person.name or person.id} was enabled. Their keys work again, and their clients can sign in."
    )


PAGES = (
    ConsolePage(
        "/people", "people", "GET /v1/people", _people, {"disable": _disable, "enable": _enable}, "People"
    ),
)
