"""What is wrong with how PostgreSQL, or a pooler in front of it, is set up."""

from contextlib import ExitStack

from gateway.store.contract import IF_LOST, StoreError
from gateway.store.postgres.connecting import Connector, Direct
from gateway.store.postgres.pool import Pool

POOLER_TRIES = 4

_PROCESS = "SELECT pg_backend_pid()"
_SETTINGS = """
    SELECT current_setting('fsync') = 'on', current_setting('synchronous_standby_names') <> '',
        EXISTS (SELECT FROM pg_stat_replication WHERE application_name <> 'pg_basebackup')"""


async def risks_of(primary: Connector, pool: Pool) -> list[str]:
    ((syncs, waits_for_standby, has_standby),) = await pool.read(_SETTINGS)
    risks = [] if syncs else [f"a power cut can lose PostgreSQL's writes; {IF_LOST}. Set fsync = on"]
    if (has_standby or len(primary.hosts) > 1) and not waits_for_standby:
        risks.append(
            f"a failover of PostgreSQL loses the writes that its standby had not received; {IF_LOST}. "
            "Set synchronous_standby_names"
        )
    return risks


async def require_sessions(primary: Connector) -> None:
    """Listening, and the settings that make commits safe, need a connection to keep its server process."""
    with ExitStack() as stack:

        async def connect() -> Direct:
            stack.callback((connection := await primary.connect(statement_cache_size=0)).terminate)
            return connection

        first = await connect()
        if await first.fetchval(_PROCESS) == first.get_server_pid():  # a pooler names one of its own
            return
        second, own, other = await connect(), set[int](), set[int]()
        for _ in range(POOLER_TRIES):
            own.add(await first.fetchval(_PROCESS))
            other.add(await second.fetchval(_PROCESS))
    if len(own) > 1 or len(other) > 1 or own == other:
        raise StoreError(
            "PostgreSQL is behind a pooler that shares connections between transactions; "
            "connect to it directly, or set pool_mode = session"
        )
