"""Keys: finding, creating and revoking them."""

from typing import get_args

from gateway.auth.keys import SERVICE_AGENT_NOTE
from gateway.base.errors import WrongState
from gateway.base.principal import Role
from gateway.console.names import id_for, known_principals
from gateway.console.pages.page import ConsolePage, FormResult, Values
from gateway.console.visit import Visit


async def _keys(visit: Visit) -> Values:
    keys, known = await visit.listed("GET /v1/keys", "q"), await known_principals(visit)
    if not keys.items and (words := visit.query.get("q")) and (person := id_for(words, known)) != words:
        keys = await visit.listed("GET /v1/keys", q=person)
    return {
        "keys": keys,
        "users": [each for each in known if each.kind == "user" and each.has_had_credential],
    }


async def _create(visit: Visit) -> FormResult:
    form = visit.form
    given = {name: form.get(name, "").strip() for name in ("principal", "kind", "owner", "expires_in")}
    if given["kind"] == "agent" and given["owner"] not in ("", form.get("confirmed_owner")):
        await _require_known_owner(visit, given["principal"], given["owner"])
    body: Values = {name: value for name, value in given.items() if value or name == "principal"}
    body["groups"] = [group.strip() for group in form.get("groups", "").split(",") if group.strip()]
    body["roles"] = [role for role in get_args(Role) if role in form]
    key = await visit.call("POST /v1/keys", body=body)
    text = f"This is the key for {key.principal}, with the id {key.id}. Copy it now: it cannot be looked up."
    if key.owner is not None:
        text += " " + SERVICE_AGENT_NOTE.format(agent=key.principal, owner=key.owner)
    return FormResult(text, secret=key.key)


async def _require_known_owner(visit: Visit, agent: str, owner: str) -> None:
    owners = (await visit.call("GET /v1/principals", id=owner)).items
    is_new = agent and not (await visit.call("GET /v1/principals", id=agent)).items
    if is_new and not any(each.has_had_credential for each in owners):
        message = f"Nobody has had a key or token as '{owner}', and an agent's owner can never be changed"
        if (meant := id_for(owner, await known_principals(visit))) != owner:
            message += f". The person who is called that has the id '{meant}'"
        raise WrongState("unknown_owner", f"{message}. Correct the name, or confirm it below")


async def _revoke(visit: Visit) -> FormResult:
    await visit.act("DELETE /v1/keys/{id}")
    return FormResult("The key is revoked.")


PAGES = (ConsolePage("/keys", "keys", "GET /v1/keys", _keys, {"create": _create, "revoke": _revoke}, "Keys"),)
