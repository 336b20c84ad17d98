"""What causes triggers: proposed actions, decisions and calls. Each commits together with its cause."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from gateway.activity.events import Event
from gateway.activity.recorder import Recorder, Trail
from gateway.api.routes import ApiError, invalid
from gateway.approvals.decision import Case, Ending, Stale
from gateway.approvals.runner import trail_of
from gateway.approvals.store import Ledger, Revised
from gateway.approvals.voiding import Check
from gateway.base.principal import Principal
from gateway.base.sealing import Fingerprints
from gateway.catalog.builtin import ActionRoute, BuiltinTool, structured_result
from gateway.protocol.call import GATEWAY, Call
from gateway.protocol.errors import quoted
from gateway.protocol.fields import raw, read
from gateway.protocol.tools import Hints
from gateway.store.contract import Write
from gateway.webhooks.handlers import Handler, Handlers
from gateway.webhooks.triggers import Trigger, Triggers

PROPOSE = "action__propose"
MAX_PAYLOAD_BYTES = 1 << 20
MAX_NAMED_ACTIONS = 50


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


class Sources:
    def __init__(
        self,
        handlers: Handlers,
        triggers: Triggers,
        ledger: Ledger,
        check: Check,
        fingerprints: Fingerprints,
        recorder: Recorder,
    ) -> None:
        self._handlers = handlers
        self._triggers = triggers
        self._ledger = ledger
        self._check = check
        self._fingerprints = fingerprints
        self._recorder = recorder

    def tool(self) -> BuiltinTool:
        return BuiltinTool(
            PROPOSE,
            self._propose,
            Hints(),
            admits=lambda caller: bool(self._handlers.serving(caller.principal)),
            addendum=lambda caller: self._on_offer(caller.principal),
            proposes=self._vet,
        )

    def of_call(self, event: Event) -> list[Write]:
        # A handler that answers with `trigger__complete` must not set itself off again.
        if "tool_call.completed" not in self._handlers.subscribers or event.upstream == "trigger":
            return []
        return self._triggers.announcing(
            "tool_call.completed",
            lambda: event,
            lambda viewer: viewer.is_admin or viewer.id == event.principal,
            principal=event.principal,
            decision_id=event.decision_id,
        )

    async def of_decision(self, before: Case | None, case: Case) -> Revised:
        held = case.decision
        if before is not None and (
            before.decision.status != "pending_approval" or held.status == "pending_approval"
        ):
            return case, ()
        writes = self._triggers.announcing(
            "decision.created" if before is None else "decision.resolved",
            lambda: replace(held, arguments=raw(self._recorder.redacted(held.tool, held.arguments))),
            held.is_visible_to,
            principal=held.principal,
            decision_id=held.id,
        )
        if held.tool == PROPOSE and held.status == "approved":
            case, more = await self._carry_out(case)
            writes += more
        return case, writes

    async def _carry_out(self, case: Case) -> Revised:
        """An approved action needs nothing from its requester, so it does not wait to be collected."""
        held, caller = case.decision, replace(GATEWAY, principal=case.requester)
        proposal = msgspec.json.decode(held.arguments, type=Proposal)
        try:
            await self._check(case, "fresh")
            handler = self._handlers.serving(case.requester).get(proposal.action)
            if handler is None or handler.id != held.handler_id:
                raise Stale("The action no longer has the handler that was approved")
        except Stale as stale:
            return case.voided(stale), ()
        trigger, writes = self._trigger(
            handler, proposal, principal=held.principal, decision_id=held.id, trust_id=held.trust_id
        )
        result = structured_result(_proposed(trigger))
        call = Call(caller, "tools/call", {"arguments": held.arguments}, size=len(held.arguments))
        writes += self._recorder.execution(trail_of(call, case), "ok", result)
        return case.after("start").after("complete"), [
            *writes,
            self._ledger.endings.keep(held, Ending(result)),
        ]

    async def _propose(self, call: Call, proposal: Proposal, trail: Trail) -> Proposed:
        """Ask for an action to be carried out by its handler. Once it is allowed or approved, it is
        delivered in the background."""
        handler = await self._handler_for(call, proposal)
        trigger, writes = self._trigger(
            handler, proposal, principal=call.caller.principal.id, trust_id=trail.trust_id
        )
        await self._triggers.commit(writes)
        return _proposed(trigger)

    async def _vet(self, call: Call, proposal: Proposal) -> ActionRoute:
        handler = await self._handler_for(call, proposal)
        url, _secrets = self._handlers.destination(self._handlers.entries[handler.id])
        return ActionRoute(proposal.action, handler.id, self._fingerprints.of(url))

    async def _handler_for(self, call: Call, proposal: Proposal) -> Handler:
        if len(proposal.payload) > MAX_PAYLOAD_BYTES:
            raise invalid(f"The payload is larger than {MAX_PAYLOAD_BYTES} bytes")
        if read(proposal.payload, dict[str, Any]) is None:
            raise invalid("The payload must be an object, with no number out of range")
        await self._handlers.refresh()
        if (handler := self._handlers.serving(call.caller.principal).get(proposal.action)) is None:
            message = (
                f"No handler carries out {quoted(proposal.action)}. {self._on_offer(call.caller.principal)}"
            )
            raise ApiError(404, "not_found", message)
        return handler

    def _on_offer(self, caller: Principal) -> str:
        return f"Actions: {', '.join(sorted(self._handlers.serving(caller))[:MAX_NAMED_ACTIONS])}."

    def _trigger(self, handler: Handler, proposal: Proposal, **about: Any) -> tuple[Trigger, list[Write]]:
        return self._triggers.new(handler, "action", proposal.payload, action=proposal.action, **about)


def _proposed(trigger: Trigger) -> Proposed:
    return Proposed(trigger.id, trigger.id, trigger.action, trigger.status)
