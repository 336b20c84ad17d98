"""The last step: runs the tool, at its upstream or here."""

from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from gateway.catalog.builtin import BuiltinTool
from gateway.catalog.target import Target
from gateway.pipeline.call import Next, Step, ToolCall
from gateway.pipeline.content import ContentFilters, Origin
from gateway.pipeline.forwarding import Forwarder
from gateway.protocol.call import Result, refusal_result
from gateway.protocol.errors import Refusal
from gateway.store.contract import Store, Write


def invoke(forwarder: Forwarder, content: ContentFilters, store: Store) -> Step:
    def step(call: ToolCall, _next: Next) -> Awaitable[Result]:
        call.record.invoked = True
        if isinstance(call.tool, Target):
            return forwarder.forward(call.request, call.tool, call.plan.subject, call.record)
        return run_builtin(call, call.tool)

    async def run_builtin(call: ToolCall, tool: BuiltinTool) -> Result:
        if isinstance(answer := await tool.run(call.request, call.record), Result):
            return await filtered(call, tool, answer)
        try:
            result = await filtered(call, tool, answer.value)  # first, since the commit may store it
        except Refusal as refusal:
            await commit(call, refusal_result(refusal), answer.writes)
            raise
        await commit(call, result, answer.writes)
        return result

    async def filtered(call: ToolCall, tool: BuiltinTool, result: Result) -> Result:
        if not tool.governed:
            return result
        request, subject = call.request, call.plan.subject
        origin = Origin(subject.upstream, request.caller.principal, subject, request, call.record)
        origin = replace(origin, is_private=tool.recorded is not None)
        return await content.passed(origin, replace(result, labels=call.record.labels_given))

    def commit(call: ToolCall, result: Result, writes: Sequence[Write]) -> Awaitable[None]:
        return call.commit(result, writes) if call.commit else store.commit(writes)

    return step
