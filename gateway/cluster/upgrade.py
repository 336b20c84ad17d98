"""Makes a store ready for this release."""

from functools import partial

from gateway.cluster.bus import EVERYONE, has_listener
from gateway.store.backup import require_whole
from gateway.store.contract import Store
from gateway.store.migration import migrate


async def upgrade_store(store: Store) -> bool:
    """True if it had to be migrated."""
    await require_whole(store)
    return await migrate(store, is_in_use=partial(has_listener, store, EVERYONE))
