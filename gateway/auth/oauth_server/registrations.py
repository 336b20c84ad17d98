"""Dynamic client registration (RFC 7591). It takes no credential, so all of it is bounded."""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.auth.keys import digest
from gateway.auth.oauth_server.clients import AUTH_METHODS, Client, metadata_in
from gateway.base.clock import Clock
from gateway.base.errors import InvalidRequest
from gateway.store.contract import Delete, Put, Store, Write, time_rank
from gateway.store.table import Table

# A client is used once a person has let it in. Beyond each number, the oldest of that kind gives way.
MAX_UNUSED, UNUSED_SECONDS = 2000, 86400.0
MAX_USED, USED_SECONDS = 20_000, 365 * 86400.0
EVICTED_AT_ONCE = 8  # more than one, since registrations that come together may all find room


class Registrations:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._table = Table(store, "oauth-clients", Client)
        self._clock = clock

    async def find(self, client_id: str) -> Client | None:
        return (await self._table.get(client_id[:100]))[0]

    async def register(self, document: bytes, allow_redirects: Sequence[str]) -> dict[str, Any]:
        metadata = metadata_in(document)
        method = metadata.token_endpoint_auth_method or "client_secret_basic"
        if method not in AUTH_METHODS:
            message = f"token_endpoint_auth_method must be one of: {', '.join(AUTH_METHODS)}"
            raise InvalidRequest(message, "invalid_client_metadata")
        client = metadata.as_client(f"client_{secrets.token_hex(16)}", allow_redirects)
        secret = None if method == "none" else f"sk-csc-{secrets.token_hex(24)}"
        client = replace(client, secret_digest=secret and digest(secret))
        await self._store.commit(await self._writes(client, "unused", MAX_UNUSED, UNUSED_SECONDS))
        return {
            "client_id": client.id,
            "client_id_issued_at": int(self._clock.now()),
            "client_name": client.name,
            "redirect_uris": client.redirect_uris,
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": method,
            **({"client_secret": secret, "client_secret_expires_at": 0} if secret else {}),
        }

    async def renewal(self, client_id: str) -> list[Write]:
        """The writes that keep a client that is in use, if it is a registered one."""
        client = await self.find(client_id)
        return await self._writes(client, "used", MAX_USED, USED_SECONDS) if client else []

    async def _writes(self, client: Client, index: str, most: int, life: float) -> list[Write]:
        name, now = self._table.name, self._clock.now()
        is_full = await self._table.count(index) >= most
        oldest = (await self._store.scan(name, index, limit=EVICTED_AT_ONCE)).records if is_full else []
        kept = Put(name, client.id, msgspec.json.encode(client), None, now + life, {index: time_rank(now)})
        return [*(Delete(name, record.key) for record in oldest), kept]
