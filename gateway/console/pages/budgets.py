"""How much of each budget is used."""

from gateway.console.pages.page import ConsolePage, Values
from gateway.console.visit import Visit


async def _budgets(visit: Visit) -> Values:
    return {"uses": await visit.listed("GET /v1/budgets")}


PAGES = (ConsolePage("/budgets", "budgets", "GET /v1/budgets", _budgets, title="Budgets"),)
