"""Tells a session that the server has forgotten from a request that failed for a reason of its own.

The specification has 404 for it. After a restart, servers also say 400, 401, 410 or 500, or give an error
under 200. What marks a lost session is that a harmless request in it then fails in the same way.
"""

from collections.abc import Awaitable, Callable

from msgspec import Struct

_HARMLESS = ("ping", "tools/list")
_NOT_THE_SERVERS = (407, 408, 413, 429, 502, 503, 504)


class Failure(Struct, frozen=True):
    status: int
    said: str = ""  # the message of its JSON-RPC error, if it had one
    has_our_id: bool = False  # so it may be a tool's own error, after the tool ran

    @property
    def blames_handshake(self) -> bool:
        return "initializ" in self.said.lower()

    @property
    def blames_session(self) -> bool:
        return self.blames_handshake or "session" in self.said.lower()

    @property
    def did_not_run(self) -> bool:
        """Given that the session is lost."""
        return 400 <= self.status < 500 and (self.blames_session or not self.has_our_id)

    def is_like(self, other: "Failure | None") -> bool:
        if other is None or other.status != self.status:
            return False
        return other.said == self.said or (other.blames_session and self.blames_session)


async def is_lost(method: str, failure: Failure, attempt: Callable[[str], Awaitable[Failure | None]]) -> bool:
    """`attempt` sends a request with that method in the same session."""
    status, blames = failure.status, failure.blames_session
    if status in _NOT_THE_SERVERS or (status < 400 and not blames):
        return False
    if not failure.has_our_id and (status == 404 or (status == 400 and (blames or not failure.said))):
        return True
    if blames or status == 401:
        if method in _HARMLESS or failure.is_like(await attempt("ping")):
            return True
        # A ping may need neither a handshake nor a credential.
        return (failure.blames_handshake or status == 401) and failure.is_like(await attempt("tools/list"))
    for other in _HARMLESS:
        if other != method and not failure.is_like(await attempt(other)):
            return False
    return True
