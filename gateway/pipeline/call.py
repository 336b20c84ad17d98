"""A `tools/call` on its way through the steps, and what a step is."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Raw, Struct

from gateway.activity.recorder import CallRecord
from gateway.catalog.builtin import BuiltinTool
from gateway.catalog.target import Target
from gateway.policy.arguments import INLINE_BYTES, Arguments, parse_arguments
from gateway.policy.conditions import Variables
from gateway.policy.plan import Plan
from gateway.policy.verdict import Verdict
from gateway.protocol.call import Call, Result
from gateway.store.contract import Write

Tool = Target | BuiltinTool


class ToolCall(Struct):
    request: Call
    tool: Tool
    plan: Plan  # what policy makes of this principal and tool, whatever the arguments
    record: CallRecord  # what its activity event will say
    circumstances: Variables | None = None  # `now` and `labels`, if the plan reads them
    verdict: Verdict | None = None  # set by the policy step
    approved_over: tuple[str, ...] = ()  # the budgets that a person has let it exceed
    # Commits what an Uncommitted answer asks for, if that must go together with other writes.
    commit: Callable[[Result, Sequence[Write]], Awaitable[None]] | None = None
    last_parsed: tuple[Raw, Arguments] | None = None

    def short_arguments(self) -> Arguments | None:
        """Parsed only once. None if they are for `over_arguments` to read, on a thread."""
        if len(encoded := self.request.arguments) > INLINE_BYTES:
            return None
        if self.last_parsed is None or self.last_parsed[0] is not encoded:
            self.last_parsed = encoded, parse_arguments(encoded)
        return self.last_parsed[1]


Next = Callable[[ToolCall], Awaitable[Result]]
# It passes the call on, answers it, or refuses it by raising Refusal.
Step = Callable[[ToolCall, Next], Awaitable[Result]]


class OptionalStep(Struct, frozen=True):
    """It is left out for the plans that do not need it, and then costs their calls nothing."""

    step: Step
    is_needed: Callable[[Plan], bool]  # asked once for each plan


Steps = list[Step | OptionalStep]
