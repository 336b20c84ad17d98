"""What a model is told about a decision."""

from msgspec import Raw
from msgspec.structs import replace

from gateway.approvals.decision import Decision, DecisionRecord, StoredResult
from gateway.protocol.call import Result
from gateway.protocol.errors import Refusal
from gateway.protocol.fields import fields_of, raw, read, with_meta

DECISION_KEY = "mcp-gateway/decision"
GUIDANCE = (
    "Some tool calls wait for a person's approval. Such a call returns a receipt with a decision_id, and has "
    "not run. Give the user its review link, then call action__wait with that decision_id until it returns "
    "the result or a denial. Do not rephrase or split the call, or seek another route to the same effect."
)
_REPLAY = "This is the stored result of an identical call. The tool did not run again."


def refusal_for(record: DecisionRecord) -> Refusal:
    """For a decision that has no result to give, or none yet."""
    held = record.decision
    details = {"decision_id": held.id, "status": held.status, "rule": held.rule}
    said = f": {held.note.rstrip('. ')}" if held.note else ""
    wait = f"Call {_collecting(held)} to get its result, and again if that times out."
    undone = "It did not finish; check what it had done." if record.run else "It did not run."
    match held.status:
        case "pending_approval":
            advice = f"It can be reviewed at {held.review_url} . {wait} Do not try another way."
            return Refusal(
                "pending_approval", _how_it_stands(held), advice, review_url=held.review_url, **details
            )
        case "approved" | "running" | "awaiting_input":
            return Refusal("pending_approval", _how_it_stands(held), wait, **details)
        case "denied":
            return Refusal(
                "denied", f"{held.decided_by} denied this call ({held.id}){said}", reason=held.note, **details
            )
        case "expired" | "cancelled":
            again = (
                "Tell the user why."
                if record.denied
                else "If it is still needed, make the call again to ask anew."
            )
            advice = f"{undone} {again}"
            verb = "has expired" if held.status == "expired" else "was cancelled"
            return Refusal(
                "denied" if record.denied else held.status,
                f"The request {held.id} {verb}{said}",
                advice,
                **details,
            )
        case "outcome_unknown":
            return Refusal("outcome_unknown", f"The approved call {held.id} was interrupted{said}", **details)
        case "failed" if held.note:
            advice = "It did not run. Make the call again to ask anew."
            return Refusal("upstream_unavailable", held.note, advice, **details)
    advice = "It did run, so do not repeat it without checking."
    return Refusal("expired", f"The result of {held.id} is no longer kept", advice, **details)


def status_message(held: Decision) -> str:
    """For the person at a client that shows how an open call stands."""
    return _how_it_stands(held) + (
        f". Review it at {held.review_url}" if held.status == "pending_approval" else ""
    )


def reminder_of(held: Decision) -> str:
    about = f"A note from the gateway, apart from this result: your earlier call to {held.tool}"
    if held.status == "approved":
        return (
            f"{about} was approved, and has not run. Call {_collecting(held)} to run it, "
            "or action__cancel if it is no longer wanted."
        )
    ran = "may have run" if held.status == "outcome_unknown" else "has run"
    return f"{about} {ran}. Do not repeat it. If you have not had its answer, call {_collecting(held)}."


def not_sent(record: DecisionRecord, refusal: Refusal) -> Refusal:
    """For an approved call that could not be sent just now. Advice of its own is for a lasting cause."""
    held = record.decision
    collect = _collecting(held)
    if refusal.code == "over_budget":
        until = f"{held.expires_at:%Y-%m-%d %H:%M:%S} UTC"
        advice = (
            f"{refusal.advice} The approval lasts until {until}; if there is room by then, call {collect}."
        )
    elif refusal.advice:
        advice = f"{refusal.advice} The approval stands: after that, call {collect}."
    else:
        advice = f"The approval stands. Call {collect} shortly."
    return Refusal(cause=refusal.cause, advice=advice, decision_id=held.id, **refusal.details)


def result_of(record: DecisionRecord, stored: StoredResult | None, *, repeated_call: bool = False) -> Result:
    """Raises the upstream's own error, or a Refusal."""
    if stored is not None and stored.error is not None:
        raise stored.error.as_error()
    if stored is None or stored.result is None:
        raise _marked(refusal_for(record), record)
    fields, replay = stored.result.fields, record.sent_at is not None
    if replay and repeated_call and (content := read(fields.get("content"), list[Raw])) is not None:
        fields = fields | fields_of(content=[*content, {"type": "text", "text": _REPLAY}])
    about = raw({"decision_id": record.decision.id, "replay": replay})
    return replace(stored.result, fields=with_meta(fields, DECISION_KEY, about))


def _how_it_stands(held: Decision) -> str:
    if held.status != "pending_approval":
        return "This call is approved, and has not finished"
    because = f" ({held.reason.rstrip('. ')})" if held.reason else ""
    whose = "its user's confirmation" if held.awaits_confirmation else "a person's approval"
    return f"This call has not run: it is waiting for {whose}{because}"


def _collecting(held: Decision) -> str:
    return f'action__wait with {{"decision_id": "{held.id}"}}'


def _marked(refusal: Refusal, record: DecisionRecord) -> Refusal:
    if record.sent_at is not None:
        refusal.details["replay"] = True
    return refusal
