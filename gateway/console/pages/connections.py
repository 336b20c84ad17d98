"""Connections: a person's own accounts at upstreams."""

from gateway.base.errors import NotFound
from gateway.console.pages.page import Action, ConsolePage, FormResult, Values
from gateway.console.visit import Visit

ALL = 1000  # more than there can be upstreams


async def _all(visit: Visit) -> Values:
    return {"connections": await visit.call("GET /v1/connections", limit=ALL)}


async def _one(visit: Visit) -> Values:
    async def own() -> Values:
        listed = (await _all(visit))["connections"].items
        if (found := next((each for each in listed if each.id == visit.id and each.by), None)) is None:
            raise NotFound("There is no upstream of that name that you can connect")
        return {"connection": found}

    await own()
    # This tries the account, so its status is read once more.
    values = {
        "upstream": await visit.call("GET /v1/upstreams/{id}", visit.id),
        **await own(),
        "holders": None,
    }
    if visit.may("GET /v1/connections/{id}") and values["connection"].by == "user":
        values["holders"] = await visit.listed("GET /v1/connections/{id}", record_id=visit.id)
    return values


def named_in(form: dict[str, str]) -> str | None:
    """Only ever from a form, so that no link can say whose account is connected."""
    return form.get("principal", "").strip() or None


async def _paste(visit: Visit) -> FormResult:
    body = {"token": visit.form.get("pasted", ""), "principal": named_in(visit.form)}
    made = await visit.call("PUT /v1/connections/{id}", visit.id, body)
    saved = f"The token is saved{f' for {made.principal}' if named_in(visit.form) else ''}"
    if made.status == "rejected" or made.error:
        return FormResult(f"{saved}, but the server does not work with it.", "warn")
    return FormResult(f"{saved}.")


async def _disconnect(visit: Visit) -> FormResult:
    name = visit.form.get("id", visit.id)
    done = await visit.call("POST /v1/connections/{id}/disconnect", name, {"principal": named_in(visit.form)})
    if done.revocation == "done":
        return FormResult(f"{name} is disconnected, and its tokens are revoked.")
    if done.revocation == "failed":
        return FormResult(
            f"{name} is disconnected, but its provider did not revoke the tokens. Do so there.", "warn"
        )
    return FormResult(
        f"{name} is disconnected. The gateway cannot revoke its token, so do that where it was given."
    )


_ACTIONS: dict[str, Action] = {"paste": _paste, "disconnect": _disconnect}
_CONNECT = ConsolePage(
    "/connect/{id}",
    "connect",
    "GET /v1/connections",
    _one,
    _ACTIONS,
    section="Connections",
    form_may_leave=True,
)
PAGES = (
    ConsolePage(
        "/connections", "connections", "GET /v1/connections", _all, {"disconnect": _disconnect}, "Connections"
    ),
    _CONNECT,
)
