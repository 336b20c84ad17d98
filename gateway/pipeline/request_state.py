"""A server's `requestState` goes to the client sealed, so that it works only for a retry of the same call."""

from gateway.base.sealing import Sealer
from gateway.catalog.target import Target
from gateway.pipeline.call import ToolCall
from gateway.protocol.call import REQUEST_STATE_SECONDS, Call
from gateway.protocol.fields import require


class RequestStates:
    def __init__(self, sealer: Sealer) -> None:
        self._sealer = sealer

    def seal(self, call: Call, target: Target, state: str) -> str:
        return self._sealer.seal(state, _purpose(call, target), REQUEST_STATE_SECONDS)

    def open(self, call: Call, target: Target) -> str | None:
        """The server's own state, if the call has one that was sealed for it."""
        if "requestState" not in call.params:
            return None
        return self._sealer.open(require(call.params, "requestState", str), _purpose(call, target))

    def is_answer(self, call: ToolCall) -> bool:
        """Whether it answers a question that its tool has asked."""
        return isinstance(call.tool, Target) and self.open(call.request, call.tool) is not None


def _purpose(call: Call, target: Target) -> tuple[str, ...]:
    digest = call.arguments_digest()
    return "requestState", call.caller.principal.id, call.method, target.upstream.name, target.name, digest
