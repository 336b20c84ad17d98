"""What the configuration, the keys and the recorded calls say of a caller."""

from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import msgspec

from gateway.activity.events import Event
from gateway.auth.keys import Key
from gateway.base.errors import RequestError
from gateway.base.principal import ANONYMOUS, Principal
from gateway.cli.api_client import ApiClient
from gateway.cli.output import counting
from gateway.policy.examples import subject_of
from gateway.policy.plan import Subject
from gateway.protocol.tools import Hints
from gateway.settings.model import Settings

T = TypeVar("T")
RECENT_EVENTS = 100  # looked through for one that policy judged


def typed(item: Any, kind: type[T]) -> T:
    return msgspec.json.decode(msgspec.json.encode(item), type=kind)


def as_recorded(event: Event) -> tuple[Principal, Subject] | None:
    """None if it never came before policy."""
    if (facts := event.facts) is None or event.tool is None:
        return None
    hints = Hints(facts.read_only, facts.destructive, facts.idempotent, facts.open_world)
    principal = Principal(
        event.principal,
        facts.kind,
        facts.owner,
        facts.groups,
        facts.roles,
        personal=facts.personal,
        owner_roles=facts.owner_roles,
    )
    return principal, subject_of("tools", event.tool, hints, event.upstream)


def started_at(event: Event) -> datetime:
    """When it was judged."""
    return event.held_at or event.time - timedelta(milliseconds=event.duration_ms)


async def known_rights(name: str, settings: Settings | None, client: ApiClient | None) -> list[Principal]:
    """Groups belong to a credential, so there may be several. The one that was used last comes first.
    Those of an identity provider's user, or of a personal agent, are known only from a call."""
    if name == ANONYMOUS.id:
        return [ANONYMOUS]
    found = [token.as_principal().rights for token in (settings.auth.tokens if settings else ())]
    event = None
    if client is not None:
        now, event = datetime.now(UTC), await last_event(client, principal=name)
        keys = [typed(item, Key) async for item in client.items("GET /v1/keys")]
        found += [key.as_principal().rights for key in keys if not key.has_expired(now) and not key.personal]
    found = [principal for principal in dict.fromkeys(found) if principal.id == name]
    used = recorded[0] if event and (recorded := as_recorded(event)) else None
    return sorted(found, key=lambda principal: principal != used) or ([used] if used else [])


async def last_event(client: ApiClient, **filters: str) -> Event | None:
    events = (typed(item, Event) for item in await client.first(RECENT_EVENTS, "GET /v1/activity", **filters))
    return next((event for event in events if event.facts), None)


async def find_event(client: ApiClient, event_id: str) -> Event:
    try:
        return typed(await client.call("GET /v1/activity/{id}", event_id), Event)
    except RequestError as error:
        if error.code != "not_found":
            raise
        with counting("events searched") as progress:  # the first release's ids do not say where they are
            async for item in client.items("GET /v1/activity", limit=1000):
                progress()
                if item["id"] == event_id:
                    return typed(item, Event)
        raise
