"""The path of every `tools/call`: its steps, in order, inside its activity record."""

from gateway.activity.events import Outcome
from gateway.activity.recorder import Recorder, Trail, outcome_of
from gateway.pipeline.catalog import Catalog, Target
from gateway.pipeline.invoke import Invoker
from gateway.protocol.call import Call, Result, refusal_result
from gateway.protocol.errors import INVALID_PARAMS, Refusal, RpcError
from gateway.protocol.fields import is_object, raw, require
from gateway.protocol.headers import check_param_headers
from gateway.upstream.listing import TOOLS

_NULL = raw(None)


class ToolCalls:
    def __init__(self, catalog: Catalog, invoker: Invoker, recorder: Recorder) -> None:
        self._catalog = catalog
        self._invoker = invoker
        self._recorder = recorder

    async def call(self, call: Call) -> Result:
        """However the steps end, one event is stored before the caller hears of it."""
        if not self._recorder.has_room:
            return refusal_result(
                Refusal("upstream_unavailable", "The gateway cannot record calls right now")
            )
        trail = Trail(call)
        try:
            result = await self._steps(call, trail)
            outcome = outcome_of(result)
        except Refusal as refusal:
            result, outcome = refusal_result(refusal), outcome_of(refusal)
        except BaseException as error:
            stored = self._recorder.record(trail, outcome_of(error))
            if isinstance(error, Exception):  # a cancelled call has nobody left to answer
                await stored
            raise
        await self._recorder.record(trail, outcome, result)
        return result

    async def _steps(self, call: Call, trail: Trail) -> Result:
        """A step that raises refuses the call."""
        target = await self._resolve(call, trail)
        _check_arguments(call, target)
        return await self._invoker.invoke(call, target)

    async def _resolve(self, call: Call, trail: Trail) -> Target:
        name = require(call.params, "name", str)
        target = await self._catalog.find(TOOLS, call.caller, name)
        trail.upstream, trail.tool = target.upstream.name, target.canonical
        target.require_callable(TOOLS, name)
        return target

    async def turned_away(self, calls: list[Call], outcome: Outcome) -> None:
        """Record calls that a frontend refused before they got here, unless they come as a flood."""
        if self._recorder.keeps_up:
            for stored in [self._recorder.record(Trail(call), outcome) for call in calls]:
                await stored


def _check_arguments(call: Call, target: Target) -> None:
    arguments = call.params.get("arguments", _NULL)
    if not is_object(arguments) and arguments != _NULL:
        raise RpcError(INVALID_PARAMS, "The parameter 'arguments' must be an object")
    if call.mirrored is not None and target.traits is not None:
        check_param_headers(target.traits.mirrored, call.params, call.mirrored)
