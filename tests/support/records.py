"""What a gateway has stored, for a test that must wait for a write in the background."""

from gateway.store.engines import open_store


async def records_in(table, store_url, clock):
    store = await open_store(store_url, clock)
    try:
        return {record.key: record async for record in store.records(table)}
    finally:
        await store.close()
