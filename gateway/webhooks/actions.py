"""`action__propose`: asks for an action to be carried out by the handler that serves it."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.activity.recorder import CallRecord
from gateway.approvals.decision import Decision
from gateway.approvals.proposals import Delivery
from gateway.auth.identities import Identities
from gateway.base.errors import InvalidRequest, NotFound, WrongState
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints
from gateway.catalog.builtin import ActionRoute, BuiltinTool, Uncommitted
from gateway.protocol.call import Call
from gateway.protocol.errors import quoted
from gateway.protocol.fields import read
from gateway.protocol.tools import Hints
from gateway.webhooks.handlers import Handler, Handlers
from gateway.webhooks.triggers import Triggers, users_of

MAX_PAYLOAD_BYTES = 1 << 20
MAX_NAMED_ACTIONS = 50
_WAITS = "Its handler is disabled. It is carried out only if someone enables that and replays it."


class Proposal(Struct, forbid_unknown_fields=True):
    action: str
    payload: Annotated[Raw, Meta(extra_json_schema={"type": "object"})] = msgspec.field(
        default_factory=lambda: Raw(b"{}")
    )


class Proposed(Struct):
    trigger_id: str
    id: str
    action: str | None
    status: str
    note: str | None = None


class Actions:
    def __init__(
        self, handlers: Handlers, triggers: Triggers, identities: Identities, fingerprints: Fingerprints
    ) -> None:
        self._handlers = handlers
        self._triggers = triggers
        self._identities = identities
        self._fingerprints = fingerprints

    def tool(self) -> BuiltinTool:
        return BuiltinTool(
            "action__propose",
            self._propose,
            Hints(),
            admits=lambda caller: bool(self._handlers.serving(caller.principal, self._handlers.entries)),
            listed=lambda caller: bool(self._handlers.serving(caller.principal)),
            addendum=lambda caller: self._on_offer(caller.principal),
            proposes=self._vet,
        )

    async def _propose(self, call: Call, proposal: Proposal, record: CallRecord) -> Uncommitted[Proposed]:
        """Ask for an action to be carried out by its handler. Once it is allowed or approved, it is
        delivered in the background."""
        handler = await self._handler_for(call, proposal)
        if call.destination not in (None, handler.id):
            raise NotFound("The action no longer has the handler that was approved")
        trigger, writes = self._triggers.new(
            handler,
            "action",
            proposal.payload,
            action=proposal.action,
            principal=call.caller.principal.id,
            decision_id=record.decision_id,
            trust_id=record.trust_id,
            users=await users_of(self._identities, [handler.owner, call.caller.principal.id]),
        )
        record.trigger_id, note = trigger.id, _WAITS if handler.disabled_at else None
        return Uncommitted(Proposed(trigger.id, trigger.id, trigger.action, trigger.status, note), writes)

    async def delivery_of(self, decision: Decision) -> Delivery:
        await self._handlers.refresh()
        entry = self._handlers.entries.get(decision.handler_id or "")
        is_disabled = entry is not None and entry.handler.disabled_at is not None
        if decision.trigger_id and (trigger := (await self._triggers.records.get(decision.trigger_id))[0]):
            return Delivery(is_disabled, trigger.status, trigger.note)
        return Delivery(is_disabled, None, None)

    async def _vet(self, call: Call, proposal: Proposal) -> ActionRoute:
        handler = await self._handler_for(call, proposal)
        url, _secrets = self._handlers.destination(self._handlers.entries[handler.id])
        return ActionRoute(proposal.action, handler.id, self._fingerprints.of(url))

    async def _handler_for(self, call: Call, proposal: Proposal) -> Handler:
        if len(proposal.payload) > MAX_PAYLOAD_BYTES:
            raise InvalidRequest(f"The payload is larger than {MAX_PAYLOAD_BYTES} bytes")
        if read(proposal.payload, dict[str, Any]) is None:
            raise InvalidRequest("The payload must be an object, with no number out of range")
        await self._handlers.refresh()
        caller, action = call.caller.principal, proposal.action
        # One that was held before its handler was disabled names that handler, and joins its backlog.
        if handler := self._handlers.serving(caller, [call.destination]).get(action):
            return handler
        if action in self._handlers.serving(caller, self._handlers.entries):
            raise WrongState(
                "handler_unavailable", f"The handler of {quoted(action)} is disabled; tell the user"
            )
        raise NotFound(f"No handler carries out {quoted(action)}. {self._on_offer(caller)}")

    def _on_offer(self, caller: Principal) -> str:
        actions = sorted(self._handlers.serving(caller))[:MAX_NAMED_ACTIONS]
        return f"Actions: {', '.join(actions)}." if actions else "No action is available."
