"""Tells a session that the server has forgotten from a request that failed for a reason of its own.

The specification has 404 for it. After a restart, servers also say 400, 401, 410 or 500, or give an error
under 200. What marks a lost session is that a harmless request in it then fails in the same way.
"""

from collections.abc import Awaitable, Callable

from msgspec import Struct

_HARMLESS = ("ping", "tools/list")
_NOT_THE_SERVERS = (407, 408, 413, 429, 502, 503, 504)


class FailedRequest(Struct, frozen=True):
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

    def is_like(self, other: "FailedRequest | None") -> bool:
        if other is None or other.status != self.status:
            return False
        return other.said == self.said or (other.blames_session and self.blames_session)


async def is_lost(
    method: str,
    failure: FailedRequest,
    attempt: Callable[[str], Awaitable[FailedRequest | None]],
    opens_anew: Callable[[], Awaitable[bool]],
) -> bool:
    """`attempt` sends a request with that method in the same session."""
    status, is_bare = failure.status, not failure.has_our_id

    async def also_fails(other: str) -> bool:
        return other != method and failure.is_like(await attempt(other))

    if status in _NOT_THE_SERVERS or (status < 400 and not failure.blames_session):
        return False
    if status == 404 and is_bare and method in ("tools/call", "ping"):  # not "no such page or resource"
        return True
    if status >= 500:  # it may fail for everyone, or only for a moment, and the session would outlast that
        return (
            (method == "ping" or await also_fails("ping"))
            and await opens_anew()
            and failure.is_like(await attempt("tools/list"))
        )
    if status == 401 or (status >= 400 and failure.blames_handshake):  # a ping may need neither
        return method in _HARMLESS or await also_fails("ping") or await also_fails("tools/list")
    if failure.blames_session:
        return await also_fails("tools/list" if method == "ping" else "ping")
    if is_bare:  # which may also be how it meets a ping
        return await also_fails("ping" if method == "tools/list" else "tools/list")
    return all([await also_fails(other) for other in _HARMLESS if other != method])
