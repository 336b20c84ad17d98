"""Puts whatever comes back before the guards that check `results`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from msgspec.structs import replace

from gateway.activity.events import Ran
from gateway.guards.inspector import Inspector, ScanContext, blocked, log_findings
from gateway.pipeline.content import Content, Origin
from gateway.policy.current import CurrentPolicy
from gateway.policy.guard_model import Guard
from gateway.protocol.call import Question, Result, refusal_result
from gateway.protocol.errors import PeerError, Refusal
from gateway.protocol.fields import Fields, fields_of, is_object, opened, raw, read, without
from gateway.protocol.messages import Notification
from gateway.protocol.tasks import TASK_METHODS

# What a refusal calls each kind of content, and whether the request has run by then.
_KINDS: dict[str, tuple[str, Ran]] = {
    "result": ("the result", "yes"),
    "error": ("the server's error", "maybe"),
    "question": ("the server's question", "maybe"),
    "notification": ("a notification", "maybe"),
}


class GuardFilter:
    def __init__(self, policy: CurrentPolicy, inspector: Inspector) -> None:
        self._policy = policy
        self._inspector = inspector

    def is_configured(self) -> bool:
        return bool(self._policy.rulebook.guards)

    def applies(self, origin: Origin) -> bool:
        return bool(self._guards(origin))

    async def content(self, origin: Origin, content: Content) -> Content:
        return cast(Content, await self._passed(origin, content))

    async def _passed(
        self, origin: Origin, content: Result | Question | Notification | PeerError | Refusal
    ) -> object:
        is_about_task = origin.call is not None and origin.call.method in TASK_METHODS
        match content:
            case Result() if content.kind == "task" or is_about_task:
                return replace(content, fields=await self._task(origin, content.fields))
            case Result():
                kind = "result" if content.kind == "complete" else "question"
                return replace(content, fields=await self._inspect(origin, kind, content.fields))
            case Question(method, params):
                return Question(method, await self._inspect(origin, "question", params))
            case Notification(method, params):
                return Notification(method, await self._inspect(origin, "notification", params))
            case PeerError():
                body = await self._inspect(
                    origin, "error", fields_of(message=content.message, data=content.data)
                )
                return PeerError(content.code, read(body["message"], str) or "", body.get("data"))
            case Refusal():
                return await self._refusal(origin, content)

    async def _refusal(self, origin: Origin, refusal: Refusal) -> Refusal:
        """Its code stays, since that says whether the call ran."""
        try:
            passed = await self._inspect(origin, "error", fields_of(message=refusal.cause))
            cause = read(passed["message"], str)
        except Refusal:
            cause = None
        cause = cause or f"The server '{origin.upstream}' failed, and a guard has withheld why"
        return Refusal(cause=cause, advice=refusal.advice, **refusal.details)

    async def _task(self, origin: Origin, task: Fields) -> Fields:
        """Its parts are inspected one by one, as they would be in a call, and it stays a valid task."""
        state = without(task, "statusMessage", "result", "error", "inputRequests")
        state = await self._inspect(origin, "notification", state)
        if "statusMessage" in task:
            with suppress(Refusal):
                said = await self._inspect(origin, "notification", {"message": task["statusMessage"]})
                state = state | {"statusMessage": said["message"]}
        if "inputRequests" in task:
            state = state | await self._inspect(origin, "question", {"inputRequests": task["inputRequests"]})
        try:
            ends = {
                key: await self._inspect(origin, key, opened(task[key]))
                for key in ("result", "error")
                if key in task and is_object(task[key])
            }
        except Refusal as refusal:
            result = refusal_result(refusal).fields | fields_of(resultType="complete")
            return state | fields_of(status="completed", result=result)
        return state | fields_of(**ends)

    async def _inspect(self, origin: Origin, kind: str, fields: Fields) -> Fields:
        principal = origin.principal.id if origin.principal else None
        name = origin.subject.name if origin.subject else None
        arguments = origin.call.params.get("arguments") if origin.call else None
        if arguments and origin.fixed != ():  # those are the operator's, and may well be secrets
            arguments = None if origin.fixed is None else raw(without(opened(arguments), *origin.fixed))
        occasion = ScanContext("results", kind, principal, origin.upstream, name, arguments)
        inspection = await self._inspector.inspect(self._guards(origin), occasion, fields)
        if inspection.findings and origin.record is not None:
            origin.record.note(inspection.findings)
        elif inspection.findings:
            log_findings(inspection, principal, origin.upstream)
        if inspection.block is not None:
            raise blocked(inspection.block, *_KINDS[kind])
        return inspection.fields

    def _guards(self, origin: Origin) -> Sequence[Guard]:
        rulebook = self._policy.rulebook
        if origin.subject is None or origin.principal is None:
            guards = rulebook.guards_reaching(origin.upstream)
        else:
            guards = rulebook.plan(origin.subject, origin.principal).result_guards
        return (
            [guard for guard in guards if guard.fingerprint not in origin.passed] if origin.passed else guards
        )
