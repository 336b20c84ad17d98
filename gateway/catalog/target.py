"""What a name or a URI leads to."""

from typing import ClassVar, Literal

from msgspec import Raw, Struct

from gateway.base.principal import Principal
from gateway.policy.plan import Plan, Subject
from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import Caller
from gateway.protocol.errors import INVALID_PARAMS, Denied
from gateway.protocol.fields import Fields, fields_of, opened, raw
from gateway.protocol.tools import Hints, ToolTraits
from gateway.upstream.errors import CONNECT_AGAIN, connection_needed
from gateway.upstream.lists.listing import TOOLS, ListItem, ListKind
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.overrides import fixed_arguments, unlisted_hints
from gateway.upstream.server import Upstream


class Target(Struct, frozen=True):
    kind: ListKind
    upstream: Upstream
    name: str  # the upstream's own, or a URI
    entry: ListItem | None = None  # if it is listed
    # unknown: the name points to an upstream that could not say what it has.
    # unaccepted: it is withheld because it differs from its pin.
    # connected: it is the `connect` tool, of a caller who no longer needs it.
    status: Literal["callable", "withheld", "unaccepted", "unknown", "connected"] = "callable"
    governed: ClassVar[bool] = True  # see BuiltinTool

    @property
    def traits(self) -> ToolTraits | None:
        return self.entry.traits if self.entry else None

    @property
    def definition(self) -> Raw | None:
        """All that an approval of its call rests on."""
        if self.entry is None:
            return None
        own, fixed = self.entry.definitions["modern"], self.entry.fixed
        return raw(opened(own) | fields_of(fixedArguments=fixed)) if fixed else own

    @property
    def fixed(self) -> Fields:
        """The arguments that the gateway sets."""
        return (
            self.entry.fixed
            if self.entry
            else fixed_arguments(self.upstream.definitions.overrides.of(self.name))
        )

    @property
    def subject(self) -> Subject:
        """What policy and activity call it, so that a change of prefix dodges nothing."""
        category, upstream, traits = self.kind.feature, self.upstream.name, self.traits
        if category == "resources":
            return Subject(category, self.name, upstream, listed=False)
        hints = traits.hints if traits else Hints()
        if self.entry is None and self.kind is TOOLS:
            hints = unlisted_hints(self.upstream.definitions.overrides.of(self.name))
        return Subject(category, upstream + SEPARATOR + self.name, upstream, hints, self.entry is not None)

    def plan(self, rulebook: Rulebook, principal: Principal) -> Plan:
        return rulebook.plan(self.subject, principal)

    async def require_callable(self, asked_for: str, rulebook: Rulebook, caller: Caller) -> None:
        """That a server is away, or needs a connection, is told only to those who might use it."""
        if self.status == "callable":
            return
        upstream, principal = self.upstream, caller.principal
        if self.status == "unaccepted" and self.plan(rulebook, principal).usable:
            raise Denied(
                INVALID_PARAMS,
                f"{self.kind.unknown(asked_for)}. It is withheld until an admin accepts its new definition",
            )
        if self.status in ("withheld", "unaccepted") or not rulebook.granting_globs(
            self.kind.feature, upstream.name, principal
        ):
            raise Denied(INVALID_PARAMS, self.kind.unknown(asked_for))
        if self.status == "unknown":
            raise upstream.refusal(await upstream.why_unlisted(self.kind, caller), principal)
        if upstream.account is not None and upstream.account.is_rejected:
            raise upstream.worded(connection_needed(CONNECT_AGAIN), principal)
