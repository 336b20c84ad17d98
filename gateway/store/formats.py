"""The store's formats: each one after the first is the migration that leads to it."""

from collections.abc import Callable, Mapping, Sequence

from gateway.store import format_2, format_3, format_4
from gateway.store.contract import Delete, Put, StoreError, Write

# Gives the writes that take a record's place: `[record]` keeps it, and `[]` removes it. It must be a pure
# function, and must carry its own copy of any type that it decodes, since today's types will change.
# To give records other keys, move them to a new table.
Rewrite = Callable[[Put], Sequence[Write]]
Migration = Mapping[str, Rewrite]  # by table. Logs are never rewritten, so old entries must stay readable.

# By the format that each leads to: 2, 3 and so on. One that has been released is never changed.
MIGRATIONS: dict[int, Migration] = {2: format_2.MIGRATION, 3: format_3.MIGRATION, 4: format_4.MIGRATION}


def latest_format() -> int:
    return max(MIGRATIONS, default=1)


def rewritten(number: int, record: Put) -> Sequence[Write]:
    migration = MIGRATIONS[number]
    writes = migration[record.table](record)
    for write in writes:
        if isinstance(write, Put | Delete):
            if write.table in migration and (write.table, write.key) != (record.table, record.key):
                raise StoreError(f"migration {number} would overwrite a record that it may not have read yet")
            if write.expect is not None:
                raise StoreError(f"migration {number} checks a version, and so might never finish")
    return writes


def require_readable(number: int, holder: str) -> None:
    if not 1 <= number <= latest_format():
        raise StoreError(
            f"{holder} has store format {number}, and this release reads formats up to {latest_format()}; "
            "upgrade the gateway"
        )
