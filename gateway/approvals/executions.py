"""What activity is told of a held call that ends outside its own request. It commits with its decision."""

from datetime import datetime

from gateway.activity.events import Settlement
from gateway.activity.outcomes import Failure
from gateway.activity.recorder import CallRecord, Recorder
from gateway.approvals.decision import DecisionRecord
from gateway.approvals.store import Revised
from gateway.policy.labels import names_of
from gateway.protocol.call import Call, Caller
from gateway.protocol.capabilities import NO_CAPABILITIES
from gateway.protocol.versions import MODERN
from gateway.store.contract import Write


def call_record_of(call: Call, record: DecisionRecord) -> CallRecord:
    held = record.decision
    return CallRecord(
        call,
        held.upstream,
        held.tool,
        held.rule,
        held.id,
        held.decided_by,
        held.trust_id,
        _counted_at(record),
        labels=names_of(held.labels),
        shadow=record.shadow,
    )


def interruption_of(record: DecisionRecord) -> Failure:
    """For a decision that has ended after its call may have begun, so that its effect is not known."""
    return Failure(record.decision.note or "Its question was not answered in time", "outcome_unknown")


def interrupted(recorder: Recorder, record: DecisionRecord) -> tuple[DecisionRecord, list[Write]]:
    """The record with its event, and the writes of that."""
    caller = Caller(record.requester, record.run.version if record.run else MODERN, NO_CAPABILITIES)
    call_record = call_record_of(Call(caller, "tools/call", {"arguments": record.decision.arguments}), record)
    call_record.failure, call_record.invoked = interruption_of(record), True
    is_lost = record.decision.status == "outcome_unknown"
    writes = recorder.execution(call_record, "upstream_error" if is_lost else "cancelled", None)
    return record.with_event(call_record.event), writes


def settled(recorder: Recorder, record: DecisionRecord) -> list[Write]:
    """For a decision that has ended without running."""
    held = record.decision
    settlement = Settlement(
        principal=held.principal,
        owner=held.owner,
        upstream=held.upstream,
        tool=held.tool,
        rule=held.rule,
        outcome="cancelled" if held.status == "cancelled" and not record.denied else "denied",
        held_at=_counted_at(record),
        shadow=record.shadow,
    )
    return recorder.settlement(settlement)


def _counted_at(record: DecisionRecord) -> datetime | None:
    """The first release, which kept no basis, did not count a call while it was held."""
    return record.decision.created_at if record.basis else None


def record_ending(recorder: Recorder, before: DecisionRecord | None, record: DecisionRecord) -> Revised:
    """A call that is given up in the middle of its questions has run in part, and one that is lost while
    it seemed to be waiting may have run."""
    if before is None or before.decision.status == "running":
        return record, ()
    if record.decision.is_open or not before.decision.is_open:
        return record, ()
    if record.decision.status == "outcome_unknown" or before.decision.status == "awaiting_input":
        return interrupted(recorder, record)
    return record, settled(recorder, record)
