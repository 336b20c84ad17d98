"""Where a person links their Slack account."""

from gateway.console.pages.page import Action, ConsolePage, FormResult, Values
from gateway.console.visit import Visit


async def _slack(visit: Visit) -> Values:
    return {"slack": await visit.call("GET /slack/link")}


async def _begin(visit: Visit) -> FormResult:
    await visit.call("POST /slack/link")
    return FormResult("A new code was made.")


async def _accept(visit: Visit) -> FormResult:
    await visit.call("PUT /slack/link", body={"account": visit.form.get("id", "")})
    return FormResult("Your Slack account was linked.")


async def _unlink(visit: Visit) -> FormResult:
    await visit.call("DELETE /slack/link")
    return FormResult("Your Slack account was unlinked.")


_ACTIONS: dict[str, Action] = {"begin": _begin, "accept": _accept, "unlink": _unlink}
PAGES = (ConsolePage("/slack", "slack", "GET /slack/link", _slack, _ACTIONS, section="My access"),)
