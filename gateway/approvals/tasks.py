"""A decision in the shape of a task, for a client that takes them. Its id is the decision's."""

from gateway.approvals.receipts import result_of, status_message
from gateway.approvals.runner import DecisionState
from gateway.protocol.call import refusal_result
from gateway.protocol.errors import PeerError, Refusal
from gateway.protocol.fields import Fields, fields_of, raw
from gateway.protocol.messages import ErrorBody

POLL_MS = 1000


def as_task(state: DecisionState) -> Fields:
    record, held = state.record, state.record.decision
    task = {"ttlMs": raw(None)} | fields_of(
        taskId=held.id,
        status="working",
        createdAt=held.created_at,
        lastUpdatedAt=held.votes[-1].time if held.votes else held.created_at,
        pollIntervalMs=POLL_MS,
    )
    if held.status == "awaiting_input" and record.run is not None and record.run.questions:
        unanswered = {
            key: asked for key, asked in record.run.questions.items() if key not in record.run.answers
        }
        # A task never uses a key twice, and a server may in each round.
        keyed = {f"{record.run.round}.{key}": asked for key, asked in unanswered.items()}
        return task | fields_of(status="input_required", inputRequests=keyed)
    if held.is_open:
        return task | fields_of(statusMessage=status_message(held))
    if held.status == "cancelled":
        return task | fields_of(status="cancelled", statusMessage=held.note)
    try:
        result = result_of(record, state.stored)
    except Refusal as refusal:
        result = refusal_result(refusal)
    except PeerError as error:
        return task | fields_of(status="failed", error=ErrorBody.of(error))
    return task | fields_of(status="completed", result=result.fields | fields_of(resultType="complete"))
