"""My access: a person's own clients and keys."""

from gateway.console.pages.page import Action, ConsolePage, FormResult, Values
from gateway.console.visit import Visit

ALL = 1000  # more than a person can have of either


async def _access(visit: Visit) -> Values:
    return {
        "own": await visit.call("GET /v1/me"),
        "grants": await visit.call("GET /v1/me/grants", limit=ALL),
        "keys": await visit.call("GET /v1/me/keys", limit=ALL),
        "slack": await visit.call("GET /slack/link") if "GET /slack/link" in visit.api.routes else None,
    }


async def _create(visit: Visit) -> FormResult:
    body = {"name": visit.form.get("name", "").strip(), "expires_in": visit.form.get("expires_in") or None}
    key = await visit.call("POST /v1/me/keys", body=body)
    return FormResult(
        f"This is the key for {key.principal}. Copy it now: it cannot be looked up.", secret=key.key
    )


async def _revoke_key(visit: Visit) -> FormResult:
    await visit.act("DELETE /v1/me/keys/{id}")
    return FormResult("The key is revoked.")


async def _revoke_grant(visit: Visit) -> FormResult:
    await visit.act("DELETE /v1/me/grants/{id}")
    return FormResult("The client is signed out.")


_ACTIONS: dict[str, Action] = {"create": _create, "revoke-key": _revoke_key, "revoke-grant": _revoke_grant}
PAGES = (ConsolePage("/access", "access", "GET /v1/me", _access, _ACTIONS, "My access"),)
