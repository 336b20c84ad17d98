"""The activity event of an approved call that ran outside its own request. It commits with its decision."""

from collections.abc import Sequence

from gateway.activity.events import Outcome
from gateway.activity.recorder import CallRecord, Recorder
from gateway.approvals.decision import DecisionRecord
from gateway.protocol.call import Call, Caller
from gateway.protocol.capabilities import NO_CAPABILITIES
from gateway.protocol.versions import MODERN
from gateway.store.contract import Write


def call_record_of(call: Call, record: DecisionRecord) -> CallRecord:
    held = record.decision
    return CallRecord(call, held.upstream, held.tool, held.rule, held.id, held.decided_by, held.trust_id)


def event_without_result(recorder: Recorder, record: DecisionRecord, outcome: Outcome) -> list[Write]:
    caller = Caller(record.requester, record.run.version if record.run else MODERN, NO_CAPABILITIES)
    call = Call(caller, "tools/call", {"arguments": record.decision.arguments})
    return recorder.execution(call_record_of(call, record), outcome, None)


async def event_if_abandoned(
    recorder: Recorder, before: DecisionRecord | None, record: DecisionRecord
) -> Sequence[Write]:
    """A call that is given up in the middle of its questions has run in part, and one that is lost while
    it seemed to be waiting may have run."""
    if before is None or before.decision.status == "running":
        return ()
    if record.decision.status == "outcome_unknown" != before.decision.status:
        return event_without_result(recorder, record, "upstream_error")
    abandoned = before.decision.status == "awaiting_input" and not record.decision.is_open
    return event_without_result(recorder, record, "cancelled") if abandoned else ()
