"""Creates the gateway's schema in a database that lacks it."""

from importlib.resources import files

from gateway.store.contract import StoreError
from gateway.store.formats import latest_format
from gateway.store.postgres.commits import NAMED_SLOTS, WRITER_SLOTS
from gateway.store.postgres.connecting import SCHEMA, Connection

_LAYOUT = files("gateway.store.postgres").joinpath("schema.sql").read_text()
_SETTING_UP = "x'4D435000'::integer, 0"
_TABLES = f"""
    SELECT array(SELECT relname::text FROM pg_class WHERE relnamespace = space.oid AND relname = 'slots')
    FROM pg_namespace space WHERE nspname = '{SCHEMA}'"""

_IS_USABLE = f"SELECT has_schema_privilege(oid, 'USAGE') FROM pg_namespace WHERE nspname = '{SCHEMA}'"


async def prepare(connection: Connection) -> None:
    """A connection on which this fails must be closed, since it may hold the lock."""
    if await connection.fetchval(_IS_USABLE) is False:
        raise StoreError(f"PostgreSQL's user may not use the schema {SCHEMA}; make it that schema's owner")
    if await connection.fetchval(_TABLES):
        return
    # Taken before the transaction, which would otherwise not see what the last holder has created.
    await connection.execute(f"SELECT pg_advisory_lock({_SETTING_UP})")
    async with connection.transaction():
        if (tables := await connection.fetchval(_TABLES)) is None:
            await _create_schema(connection)
        if not tables:
            await connection.execute(_LAYOUT)
            await connection.execute("INSERT INTO state (format) VALUES ($1)", latest_format())
            last = NAMED_SLOTS + WRITER_SLOTS - 1
            await connection.execute("INSERT INTO slots (slot) SELECT generate_series(0, $1::integer)", last)
    await connection.execute(f"SELECT pg_advisory_unlock({_SETTING_UP})")


async def _create_schema(connection: Connection) -> None:
    if not await connection.fetchval("SELECT has_database_privilege(current_database(), 'CREATE')"):
        raise StoreError(
            f"PostgreSQL's user may not create the schema {SCHEMA}; "
            f"make it the owner of the database, or run CREATE SCHEMA {SCHEMA} AUTHORIZATION <that user>"
        )
    await connection.execute(f"CREATE SCHEMA {SCHEMA}")
