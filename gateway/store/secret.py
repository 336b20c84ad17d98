"""The secret of a gateway whose configuration names none."""

import secrets

from gateway.store.contract import ABSENT, Put, Store
from gateway.store.retry import retry_on_conflict


async def earlier_secret(store: Store) -> bytes | None:
    """The one that was generated before the configuration named one. What it encrypted must still open."""
    record = await store.get("gateway", "secret")
    return record.value if record else None


@retry_on_conflict
async def stored_secret(store: Store, proposed: bytes | None = None) -> bytes:
    """The first process to start makes it."""
    if (secret := await earlier_secret(store)) is None:
        secret = proposed or secrets.token_bytes(32)
        await store.commit([Put("gateway", "secret", secret, expect=ABSENT)])
    return secret
