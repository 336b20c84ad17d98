"""What a name or a URI leads to."""

from typing import ClassVar, Literal

from msgspec import Raw, Struct

from gateway.base.principal import Principal
from gateway.policy.plan import Plan, Subject
from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import Caller
from gateway.protocol.errors import INVALID_PARAMS, Denied
from gateway.protocol.tools import Hints, ToolTraits
from gateway.upstream.errors import CONNECT_AGAIN, connection_needed
from gateway.upstream.lists.listing import ListItem, ListKind
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.server import Upstream


class Target(Struct, frozen=True):
    kind: ListKind
    upstream: Upstream
    name: str  # the upstream's own, or a URI
    entry: ListItem | None = None  # if it is listed
    # unknown: the name points to an upstream that could not say what it has.
    # connected: it is the `connect` tool, of a caller who no longer needs it.
    status: Literal["callable", "withheld", "unknown", "connected"] = "callable"
    governed: ClassVar[bool] = True  # see BuiltinTool

    @property
    def traits(self) -> ToolTraits | None:
        return self.entry.traits if self.entry else None

    @property
    def definition(self) -> Raw | None:
        return self.entry.definitions["modern"] if self.entry else None

    @property
    def subject(self) -> Subject:
        """What policy and activity call it, so that a change of prefix dodges nothing."""
        category, upstream, traits = self.kind.feature, self.upstream.name, self.traits
        if category == "resources":
            return Subject(category, self.name, upstream, listed=False)
        name, hints = upstream + SEPARATOR + self.name, traits.hints if traits else Hints()
        return Subject(category, name, upstream, hints, self.entry is not None)

    def plan(self, rulebook: Rulebook, principal: Principal) -> Plan:
        return rulebook.plan(self.subject, principal)

    async def require_callable(self, asked_for: str, rulebook: Rulebook, caller: Caller) -> None:
        """That a server is away, or needs a connection, is told only to those who might use it."""
        if self.status == "callable":
            return
        upstream, principal = self.upstream, caller.principal
        if self.status == "withheld" or not rulebook.granting_globs(
            self.kind.feature, upstream.name, principal
        ):
            raise Denied(INVALID_PARAMS, self.kind.unknown(asked_for))
        if self.status == "unknown":
            raise upstream.refusal(await upstream.why_unlisted(self.kind, caller), principal)
        if upstream.account is not None and upstream.account.is_rejected:
            raise upstream.worded(connection_needed(CONNECT_AGAIN), principal)
