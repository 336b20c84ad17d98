"""Who shares a session or a process with whom."""

from typing import NamedTuple

from gateway.protocol.call import Caller
from gateway.protocol.capabilities import NO_CAPABILITIES
from gateway.protocol.versions import Era
from gateway.settings.upstream import UpstreamSettings

# A shared legacy process is initialized once for all callers, so it is told of every kind of
# question. One that a caller did not declare is refused when it comes.
_ANY_QUESTION = b'{"elicitation":{"form":{},"url":{}},%b"sampling":{}}'


class SessionKey(NamedTuple):
    """Callers with the same session key use the same connection."""

    era: Era
    profile: bytes  # the client capabilities that a legacy session was opened with
    principal: str | None = None  # None: the gateway's own, or everyone's
    session: str | None = None


_MODERN = SessionKey("modern", b"")


class SessionKeys:
    def __init__(self, settings: UpstreamSettings, per_principal: bool) -> None:
        self._http = settings.url is not None
        self._personal = per_principal
        self._per_session = self._http or settings.isolation == "session"
        self.shared = settings.isolation == "shared"
        self._shared_profile = _ANY_QUESTION % (b"" if settings.roots == "never" else b'"roots":{},')

    def for_calls(self, caller: Caller, era: Era) -> SessionKey:
        if self.shared or (self._http and era == "modern"):
            return SessionKey(era, b"", caller.principal.id) if self._personal else self.for_lists(era)
        profile = caller.capabilities.profile if era == "legacy" else b""
        return SessionKey(era, profile, caller.principal.id, caller.session if self._per_session else None)

    def for_lists(self, era: Era, profile: bytes = NO_CAPABILITIES.profile) -> SessionKey:
        """No caller's state has touched its session, so its lists hold for anyone with this profile."""
        if era == "modern":
            return _MODERN
        return SessionKey(era, self._shared_profile if self.shared else profile)
