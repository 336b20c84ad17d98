"""Tells a store that refuses one large write from a store that is down."""

from gateway.store.contract import Put, Store, StoreError

# However it is configured, a working store takes a commit of this size.
SAFE_BYTES = 512 << 10
MAX_REFUSALS = 3  # of one larger write in a row, by a store that takes others, before it is given up


async def takes_small_writes(store: Store) -> bool:
    try:
        await store.commit([Put("gateway", "probe", bytes(SAFE_BYTES // 8), expires=0)], durable=False)
    except StoreError:
        return False
    return True
