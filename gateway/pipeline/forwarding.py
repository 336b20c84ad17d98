"""The last step: send a call to its upstream, and make safe the handles that come back."""

from msgspec.structs import replace

from gateway.base.sealing import Sealer
from gateway.catalog.resources import ResourceRoutes
from gateway.catalog.target import Target
from gateway.pipeline.rounds import through_all_rounds
from gateway.pipeline.tasks import Tasks
from gateway.protocol.call import REQUEST_STATE_SECONDS, Call, Question, Result
from gateway.protocol.errors import INVALID_PARAMS, RpcError, missing_capability
from gateway.protocol.fields import fields_of, opened, raw, read, require
from gateway.protocol.headers import NAMED_BY
from gateway.store.contract import StoreError
from gateway.upstream.errors import OutcomeUnknown


class Invoker:
    def __init__(self, sealer: Sealer, tasks: Tasks, resources: ResourceRoutes) -> None:
        self._sealer = sealer
        self._tasks = tasks
        self._resources = resources

    async def invoke(self, call: Call, target: Target) -> Result:
        params = {**call.params, NAMED_BY[call.method]: raw(target.name)}
        if "requestState" in params:
            if (state := self.upstream_state(call, target)) is None:
                raise RpcError(
                    INVALID_PARAMS, "The requestState has expired, or was not issued for this request"
                )
            params["requestState"] = raw(state)
        upstream = target.upstream
        result = await through_all_rounds(
            replace(call, params=params), lambda c: upstream.call(c, target.traits)
        )
        if result.kind == "input_required":
            return self._sealed(call, target, result)
        if result.kind == "task":
            try:
                return await self._tasks.adopt(call.caller, upstream.name, result)
            except StoreError:
                raise upstream.refusal(
                    OutcomeUnknown("started a task that the gateway could not store")
                ) from None
        await self._resources.note(call.caller, upstream, result)
        return result

    def upstream_state(self, call: Call, target: Target) -> str | None:
        """What is inside the call's requestState, if it has one that we sealed for it."""
        if "requestState" not in call.params:
            return None
        return self._sealer.open(require(call.params, "requestState", str), _purpose(call, target))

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
        sealed = self._sealer.seal(state, _purpose(call, target), REQUEST_STATE_SECONDS)
        return replace(result, fields=result.fields | fields_of(requestState=sealed))


def _purpose(call: Call, target: Target) -> tuple[str, ...]:
    digest = call.arguments_digest()
    return "requestState", call.caller.principal.id, call.method, target.upstream.name, target.name, digest
