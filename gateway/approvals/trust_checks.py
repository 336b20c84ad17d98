"""Whether earned trust still holds. A call finds that out by itself; this is for those who look at it."""

from msgspec import Raw
from msgspec.structs import replace

from gateway.approvals.checks import GONE, REDEFINED, caller_of, require_same_handler, require_same_upstream
from gateway.approvals.decision import Stale
from gateway.approvals.trust import Trust, TrustRecord, TrustStore, basis_of
from gateway.base.principal import Principal
from gateway.catalog.builtin import BuiltinTools
from gateway.catalog.upstream_tool import UpstreamTools
from gateway.policy.current import CurrentPolicy
from gateway.policy.model import Rule
from gateway.protocol.fields import raw
from gateway.store.contract import Store


class TrustChecks:
    def __init__(
        self,
        trust: TrustStore,
        builtins: BuiltinTools,
        upstream_tools: UpstreamTools,
        policy: CurrentPolicy,
        store: Store,
    ) -> None:
        self._trust = trust
        self._builtins = builtins
        self._upstream_tools = upstream_tools
        self._policy = policy
        self._store = store

    def rule_of(self, trust: Trust) -> Rule | None:
        """None once the rule has changed."""
        rules = (rule for rule in self._policy.rulebook.rules if rule.name == trust.rule)
        return next((rule for rule in rules if trust.basis.startswith(rule.fingerprint)), None)

    def confirmer_of(self, trust: Trust) -> str | None:
        return trust.owner if (rule := self.rule_of(trust)) and rule.effect == "confirm" else None

    async def checked(self, record: TrustRecord, since: float) -> Trust:
        """By a list of the server's tools from that time or later. What cannot be found out passes."""
        rule = self.rule_of(record)
        try:
            if record.void is None:
                await self._check(record, rule, since)
        except Stale as stale:
            seen, record = record, record.voided(str(stale))
            # Undoing a change must not revive it. But a tool may be gone only for a moment, and without
            # `last` it may only look different to another caller.
            if seen.last is not None and str(stale) != GONE:
                await self._trust.amend(seen, record)
        shown = {name: getattr(record, name) for name in Trust.__struct_fields__}
        when = rule.earn_trust.when if rule and rule.earn_trust else None
        return replace(Trust(**shown), when=when, confirmer=self.confirmer_of(record))

    async def _check(self, trust: TrustRecord, rule: Rule | None, since: float) -> None:
        last, epoch = trust.last, await self._store.epoch()
        if rule is None:
            raise Stale("Its rule has changed")
        if last is not None and last.epoch != epoch:
            raise Stale("The gateway's store has lost writes")
        requester = last.requester if last else Principal(trust.principal, owner=trust.owner)
        basis, handler_id = (last.basis, last.handler_id) if last else (None, None)
        caller = caller_of(requester, basis)
        if (builtin := self._builtins.find(caller, trust.tool)) is not None:
            arguments = raw({"action": trust.action})
            if trust.action is not None and last is None:
                return  # its handler was not recorded
            await require_same_handler(builtin, caller, arguments, handler_id, trust.destination)
            definition: Raw | None = builtin.definition
        else:
            if (tool := self._upstream_tools.named(trust.tool)) is None:
                raise Stale(GONE)
            require_same_upstream(tool, trust.destination)
            target = await tool.listed_since(caller, since, own=basis is not None and basis.own_list)
            if target is None:
                return
            if target.status != "callable":
                raise Stale(REDEFINED if target.status == "unaccepted" else GONE)
            definition = target.definition
        if basis_of(rule, requester, definition, handler_id, epoch) != trust.basis:
            raise Stale(REDEFINED)
