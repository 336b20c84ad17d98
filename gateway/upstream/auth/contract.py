"""The one interface for credentials towards an upstream."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from gateway.base.principal import Principal


class Credential(Struct, frozen=True):
    headers: Mapping[str, str] = {}  # of each HTTP request
    env: Mapping[str, str] = {}  # of a child process

    def __or__(self, other: "Credential") -> "Credential":
        return Credential({**self.headers, **other.headers}, {**self.env, **other.env})


class CredentialSource(Protocol):
    # The server can tell callers apart, so they share no session, process, list or cached result.
    per_principal: bool

    async def get(self, principal: Principal) -> Credential:
        """For the gateway's own requests, the principal is GATEWAY's. Raises Unavailable."""

    def rejected(self, credential: Credential) -> bool:
        """The server has answered it with 401. True if `get` may now give a better one."""

    async def close(self) -> None: ...
