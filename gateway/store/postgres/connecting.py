"""Opens a connection to whichever of a URL's hosts is the primary, and translates the library's errors."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import asyncpg
from asyncpg.pool import PoolConnectionProxy

from gateway.base.hosts import one_per_host
from gateway.store.contract import StoreError

if TYPE_CHECKING:
    Direct = asyncpg.Connection[asyncpg.Record]
    Connection = Direct | PoolConnectionProxy[asyncpg.Record]
else:
    Connection = Direct = asyncpg.Connection

OLDEST_VERSION = 14
CONNECT_SECONDS = 3.0  # to each host
LOCK_SECONDS = 3.0  # less than a caller waits, so that a commit does not go on to apply once it has failed
SCHEMA = "mcp_gateway"

# Set after connecting, since a pooler refuses them in the handshake. Every query is written for an index, and
# its plan is kept, so the planner must not choose another way while the tables are small. The last four let
# the server drop a gateway whose machine has gone.
_SETTINGS = f"""
    SET search_path = {SCHEMA}, pg_temp;
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', CASE WHEN own IN ('off', 'local') THEN 'on' ELSE own END, false)
        FROM current_setting('synchronous_commit') own;
    SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET statement_timeout = '60s';
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '30s'"""
_OPTIONS: dict[str, Any] = {
    "target_session_attrs": "primary",
    "server_settings": {"application_name": "mcp-gateway"},
}
_FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)


class Connector:
    def __init__(self, url: str) -> None:
        self.hosts = one_per_host(url)  # the one that failed last is tried last

    async def connect(self, **options: Any) -> Direct:
        reasons = []
        for url in list(self.hosts):
            try:
                return await _connect(url, options)
            except _FAILURES as error:
                reasons.append(f"{urlsplit(url).netloc.rpartition('@')[2]}: {_reason_for(error)}")
                self.hosts.sort(key=url.__eq__)
            except asyncio.CancelledError:  # its caller's time has run out
                self.hosts.sort(key=url.__eq__)
                raise
        raise StoreError(f"PostgreSQL at {'; at '.join(reasons)}")


async def _connect(url: str, options: dict[str, Any]) -> Direct:
    async with asyncio.timeout(CONNECT_SECONDS):
        try:
            connection: Direct = await asyncpg.connect(url, **_OPTIONS, **options)
        except asyncpg.TargetServerAttributeNotMatched:
            raise ConnectionError("the server is a standby, and the gateway needs the primary") from None
        except FileNotFoundError:
            raise ConnectionError("its URL names a file, such as sslrootcert, that does not exist") from None
        except ValueError as error:  # whose text may quote the password
            if isinstance(error, OSError):  # a certificate that is not trusted is both
                raise
            raise ConnectionError("its URL has an option with a wrong value, or lacks sslrootcert") from None
        try:
            if (version := connection.get_server_version().major) < OLDEST_VERSION:
                raise StoreError(
                    f"PostgreSQL {version} is too old; the gateway needs {OLDEST_VERSION} or later"
                )
            await connection.execute(f"{_SETTINGS}; SET lock_timeout = '{LOCK_SECONDS}s'")
        except BaseException:
            connection.terminate()
            raise
    return connection


@contextmanager
def as_store_error() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise StoreError(f"PostgreSQL: {_reason_for(error)}") from error


def _reason_for(error: Exception) -> str:
    return str(error).partition("\n")[0] or "no answer in time"  # its further lines may quote a row
