"""The activity event of an approved call that ran outside its own request. It commits with its decision."""

from collections.abc import Sequence

from gateway.activity.outcomes import Failure
from gateway.activity.recorder import CallRecord, Recorder
from gateway.approvals.decision import DecisionRecord
from gateway.protocol.call import Call, Caller
from gateway.protocol.capabilities import NO_CAPABILITIES
from gateway.protocol.versions import MODERN
from gateway.store.contract import Write


def call_record_of(call: Call, record: DecisionRecord) -> CallRecord:
    held = record.decision
    return CallRecord(
        call, held.upstream, held.tool, held.rule, held.id, held.decided_by, held.trust_id, held.created_at
    )


def interruption_of(record: DecisionRecord) -> Failure:
    """For a decision that has ended after its call may have begun, so that its effect is not known."""
    return Failure(record.decision.note or "Its question was not answered in time", "outcome_unknown")


def interrupted(recorder: Recorder, record: DecisionRecord) -> tuple[DecisionRecord, list[Write]]:
    """The record with its event, and the writes of that."""
    caller = Caller(record.requester, record.run.version if record.run else MODERN, NO_CAPABILITIES)
    call_record = call_record_of(Call(caller, "tools/call", {"arguments": record.decision.arguments}), record)
    call_record.failure = interruption_of(record)
    is_lost = record.decision.status == "outcome_unknown"
    writes = recorder.execution(call_record, "upstream_error" if is_lost else "cancelled", None)
    return record.with_event(call_record.event), writes


async def event_if_abandoned(
    recorder: Recorder, before: DecisionRecord | None, record: DecisionRecord
) -> Sequence[Write]:
    """A call that is given up in the middle of its questions has run in part, and one that is lost while
    it seemed to be waiting may have run."""
    if before is None or before.decision.status == "running":
        return ()
    is_lost = record.decision.status == "outcome_unknown" != before.decision.status
    is_abandoned = before.decision.status == "awaiting_input" and not record.decision.is_open
    return interrupted(recorder, record)[1] if is_lost or is_abandoned else ()
