"""Runs a call through a list of steps. The lists themselves are in app.py."""

from collections.abc import Awaitable
from functools import cache
from weakref import WeakKeyDictionary

from gateway.pipeline.call import Next, OptionalStep, Step, Steps, ToolCall
from gateway.policy.plan import Plan
from gateway.protocol.call import Result


class Pipeline:
    def __init__(self, steps: Steps) -> None:
        self._steps = tuple(steps)
        self._by_plan: WeakKeyDictionary[Plan, Next] = WeakKeyDictionary()
        self._chained = cache(_chained)  # many plans need the same steps

    def run(self, call: ToolCall) -> Awaitable[Result]:
        if (chain := self._by_plan.get(call.plan)) is None:
            chain = self._by_plan[call.plan] = self._chained(self._needed_by(call.plan))
        return chain(call)

    def _needed_by(self, plan: Plan) -> tuple[Step, ...]:
        needed = [step for step in self._steps if not isinstance(step, OptionalStep) or step.is_needed(plan)]
        return tuple(step.step if isinstance(step, OptionalStep) else step for step in needed)


def pass_on(call: ToolCall, next: Next) -> Awaitable[Result]:
    """The step that does nothing."""
    return next(call)


def _chained(steps: tuple[Step, ...]) -> Next:
    if not steps:
        return _unanswered
    first, rest = steps[0], _chained(steps[1:])
    return lambda call: first(call, rest)


async def _unanswered(call: ToolCall) -> Result:
    raise RuntimeError("the last step must answer the call")
