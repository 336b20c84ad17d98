"""What the authenticator asks of each kind of credential."""

from typing import Protocol

from gateway.auth.access import Access
from gateway.base.principal import Principal


class Verifier(Protocol):
    cache_seconds: float  # how long its answer is given again without asking
    # Its credentials are in the store, where another process may have revoked one a moment ago.
    is_stored: bool

    def accepts(self, secret: str, hashed: str) -> bool:
        """Whether the secret is of its kind. The first verifier that says so has the last word."""

    async def verify(self, secret: str, hashed: str) -> Access:
        """Raises BadCredential, or ProviderError or StoreError if there is no telling."""

    def issued(self, credential: str) -> bool:
        """Whether it was this verifier that gave a principal this `credential` name."""

    async def current(self, principal: Principal, *, afresh: bool) -> Principal | None:
        """The principal with the rights that its credential now gives, or None if that is withdrawn."""
