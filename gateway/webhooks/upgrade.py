"""Gives the triggers of an earlier release their `users`, which the store's migration cannot know."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gateway.auth.identities import Identities
from gateway.protocol.fields import encode
from gateway.store.contract import Conflict, Put, Store
from gateway.store.table import SLICE
from gateway.webhooks.triggers import Trigger, Triggers, indexes_of, users_of


async def add_users(triggers: Triggers, identities: Identities, store: Store) -> None:
    table = triggers.records.name
    while records := (await store.scan(table, "users unknown", limit=SLICE)).records:
        writes = []
        for record in records:
            trigger = msgspec.json.decode(record.value, type=Trigger)
            trigger = replace(trigger, users=await users_of(identities, trigger.parties()))
            writes.append(
                Put(table, record.key, encode(trigger), record.version, record.expires, indexes_of(trigger))
            )
        with suppress(Conflict):  # the next turn has them as they are now
            await store.commit(writes)
