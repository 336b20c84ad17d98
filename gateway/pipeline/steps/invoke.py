"""The last step: runs the tool, at its upstream or here."""

from collections.abc import Awaitable

from gateway.catalog.builtin import BuiltinTool
from gateway.catalog.target import Target
from gateway.pipeline.call import Next, Step, ToolCall
from gateway.pipeline.forwarding import Forwarder
from gateway.protocol.call import Result
from gateway.store.contract import Store


def invoke(forwarder: Forwarder, store: Store) -> Step:
    def step(call: ToolCall, _next: Next) -> Awaitable[Result]:
        call.record.invoked = True
        if isinstance(call.tool, Target):
            return forwarder.forward(call.request, call.tool, call.plan.subject)
        return run_builtin(call, call.tool)

    async def run_builtin(call: ToolCall, tool: BuiltinTool) -> Result:
        if isinstance(answer := await tool.run(call.request, call.record), Result):
            return answer
        await (call.commit(answer.value, answer.writes) if call.commit else store.commit(answer.writes))
        return answer.value

    return step
