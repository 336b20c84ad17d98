"""Sends the call of a tool, prompt or resource to its upstream, and makes safe the handles that come back."""

from msgspec.structs import replace

from gateway.activity.recorder import CallRecord
from gateway.catalog.resources import ResourceRoutes
from gateway.catalog.target import Target
from gateway.pipeline.content import ContentFilters
from gateway.pipeline.request_state import RequestStates
from gateway.pipeline.rounds import through_all_rounds
from gateway.pipeline.tasks import TaskStore
from gateway.policy.plan import Subject
from gateway.protocol.call import Call, Question, Result
from gateway.protocol.errors import INVALID_PARAMS, RpcError, missing_capability
from gateway.protocol.fields import fields_of, opened, raw, read
from gateway.protocol.headers import NAMED_BY
from gateway.store.contract import StoreError
from gateway.upstream.errors import OutcomeUnknown


class Forwarder:
    def __init__(
        self, content: ContentFilters, states: RequestStates, tasks: TaskStore, resources: ResourceRoutes
    ) -> None:
        self._content = content
        self._states = states
        self._tasks = tasks
        self._resources = resources

    async def forward(
        self, call: Call, target: Target, subject: Subject, record: CallRecord | None = None
    ) -> Result:
        params = {**call.params, NAMED_BY[call.method]: raw(target.name)}
        if "requestState" in params:
            if (state := self._states.open(call, target)) is None:
                raise RpcError(
                    INVALID_PARAMS, "The requestState has expired, or was not issued for this request"
                )
            params["requestState"] = raw(state)
        upstream = target.upstream
        result = await through_all_rounds(
            replace(call, params=params),
            lambda c: self._content.call(upstream, c, subject, target, record),
        )
        if result.kind == "input_required":
            return self._sealed(call, target, result)
        if result.kind == "task":
            try:
                return await self._tasks.adopt(call.caller, subject, result)
            except StoreError:
                raise upstream.refusal(
                    OutcomeUnknown("started a task that the gateway could not store"), call.caller.principal
                ) from None
        return await self._resources.hand_out(call.caller, upstream, result)

    def _sealed(self, call: Call, target: Target, result: Result) -> Result:
        for request in opened(result.fields.get("inputRequests")).values():
            question = read(request, Question)
            if question and (
                missing := call.caller.capabilities.missing_for(question.method, question.params)
            ):
                raise missing_capability(missing)
        state = read(result.fields.get("requestState"), str)
        if state is None:
            return result
        sealed = self._states.seal(call, target, state)
        return replace(result, fields=result.fields | fields_of(requestState=sealed))
