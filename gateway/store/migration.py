"""Brings a store's records up to the latest format, each once, even if others do so too or it is cut short.

The engine's own format is raised first, which keeps earlier releases out. How far the records have come is
in a record of its own. A rewritten record's version says by which migration, so a later pass skips it.
"""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

from msgspec.structs import replace

from gateway.store.contract import ABSENT, Conflict, Delete, Put, Store, StoreError, Write
from gateway.store.formats import MIGRATIONS, latest_format, rewritten
from gateway.store.retry import retry_on_conflict

GROUP_RECORDS = 200
GROUP_BYTES = 4 << 20


def records_are_in(number: int, expect: str | None = None) -> Put:
    """Without this record, they are in the engine's format."""
    return Put("gateway", "format", str(number).encode(), expect)


async def migrate(store: Store, is_in_use: Callable[[], Awaitable[bool]]) -> bool:
    """False if there was nothing to do. `is_in_use` says whether a gateway is serving from the store,
    which would go on writing the old format."""
    was_behind = False
    while (number := (await _progress(store))[0]) < latest_format():
        # One of this release serves only once it has migrated, so then the number has moved on.
        if await is_in_use() and (await _progress(store))[0] == number:
            raise StoreError(
                f"it must be migrated from format {number} to {latest_format()}; "
                "stop the gateways of the earlier release first"
            )
        await _advance(store)
        was_behind = True
    return was_behind


async def is_half_migrated(store: Store) -> bool:
    return (await _progress(store))[0] < await store.format()


async def _progress(store: Store) -> tuple[int, str]:
    """The records' format, and the version of the record that says so."""
    own = await store.format()  # first, since that record is written before this is raised
    record = await store.get("gateway", "format")
    return (int(record.value), record.version) if record else (own, ABSENT)


@retry_on_conflict
async def _advance(store: Store) -> None:
    """The next step: to note the records' format, to raise the engine's, or one pass over the records.
    The format counts as reached when a pass finds nothing left to do."""
    done, version = await _progress(store)
    if done >= latest_format():
        return
    number = done + 1
    if version == ABSENT:
        await store.commit([records_are_in(done, ABSENT)])
    elif await store.format() < number:
        # By itself, so that `is_in_use` is asked again: a gateway that was just starting has now either
        # shown itself, or will see this format.
        await store.raise_format(number)
    else:
        guard = _unchanged(done, version)
        if sum([await _rewrite(store, number, table, guard) for table in MIGRATIONS[number]]) == 0:
            await store.commit([records_are_in(number, version)])


def _unchanged(done: int, version: str) -> Put:
    """Changes nothing, but fails its commit once another process has finished this migration,
    and so may have begun to write the new format unmarked."""
    return replace(records_are_in(done, version), version=version)


async def _rewrite(store: Store, number: int, table: str, guard: Put) -> int:
    """Returns how many records were still to be rewritten."""
    mark, group, count, size = f"format{number}-", list[Write](), 0, 0
    async with aclosing(store.records(table)) as records:
        async for record in records:
            if record.version.startswith(mark):
                continue
            group.append(Delete(table, record.key, record.version))
            for write in rewritten(number, record):
                is_put = isinstance(write, Put)
                group.append(replace(write, version=mark + secrets.token_hex(8)) if is_put else write)
            count, size = count + 1, size + len(record.value)
            if count % GROUP_RECORDS == 0 or size >= GROUP_BYTES:
                await _commit(store, [guard, *group])
                group, size = [], 0
    await _commit(store, [guard, *group])
    return count


async def _commit(store: Store, writes: Sequence[Write]) -> None:
    with suppress(Conflict):  # another process has done some of them; the next pass finds the rest
        await store.commit(writes)
