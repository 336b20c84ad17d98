"""Gives a principal the labels of what it is about to get."""

from contextlib import suppress

from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.guards.messages import content_of
from gateway.pipeline.content import Content, Origin
from gateway.policy.arguments import over_arguments
from gateway.policy.current import CurrentPolicy
from gateway.policy.labels import Labels, Source
from gateway.policy.plan import Plan
from gateway.protocol.call import Call, Result
from gateway.protocol.errors import UNSENT, PeerError, Refusal, RpcError
from gateway.protocol.fields import encode
from gateway.store.contract import StoreError

MAX_SHOWN = 200  # characters of a name or of arguments
MAX_SHOWN_BYTES = 4096  # of the arguments that are masked to be shown


class LabelFilter:
    def __init__(
        self,
        policy: CurrentPolicy,
        labels: Labels,
        redactor: Redactor,
        clock: Clock,
        *,
        shows_arguments: bool,
    ) -> None:
        self._policy = policy
        self._labels = labels
        self._redactor = redactor
        self._clock = clock
        self._shows_arguments = shows_arguments

    def is_configured(self) -> bool:
        return bool(self._policy.rulebook.label_rules)

    def applies(self, origin: Origin) -> bool:
        return bool((plan := self._plan(origin)) and plan.label_rules)

    async def content(self, origin: Origin, content: Content) -> Content:
        if not _says_something(content) or (plan := self._plan(origin)) is None:
            return content
        assert origin.call is not None
        lives: dict[str, float] = await _lives(plan, origin.call)
        if lives:
            name = plan.subject.name
            if not plan.subject.listed or len(name) > MAX_SHOWN:
                name = self._redactor.text(name, MAX_SHOWN)
            source = Source(name, self._clock.moment(), self._shown_arguments(origin))
            try:
                await self._labels.give(origin.call.caller.principal, lives, source)
            except StoreError:
                cause = "The answer is withheld, since the gateway's store cannot note that you have seen it"
                advice = (
                    "The request has reached its server. Check whether it took effect before you repeat it."
                )
                ran = "yes" if isinstance(content, Result) and content.kind == "complete" else "maybe"
                raise Refusal("blocked", cause, advice, ran=ran) from None
        if isinstance(content, Result):
            return replace(content, labels=tuple({*content.labels, *lives}))
        return content

    def _plan(self, origin: Origin) -> Plan | None:
        if origin.subject is None or origin.call is None:
            return None
        return self._policy.rulebook.plan(origin.subject, origin.call.caller.principal)

    def _shown_arguments(self, origin: Origin) -> str | None:
        arguments = origin.call.params.get("arguments") if origin.call else None
        if not (self._shows_arguments and arguments) or origin.is_private or len(arguments) > MAX_SHOWN_BYTES:
            return None
        masked = (
            origin.record.masked(arguments, self._redactor)
            if origin.record
            else self._redactor.document(arguments)
        )
        text = encode(masked).decode()
        return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}…"


def _says_something(content: Content) -> bool:
    if isinstance(content, Refusal):
        return content.code not in UNSENT
    if isinstance(content, PeerError):
        return True
    return bool(content_of(content.fields if isinstance(content, Result) else content.params))


async def _lives(plan: Plan, call: Call) -> dict[str, float]:
    """A task is asked for without its arguments, so a condition that reads them then matches."""
    if call.method in ("tools/call", "prompts/get") and any(rule.when for rule in plan.label_rules):
        with suppress(RpcError):
            return await over_arguments(call.arguments, plan.label_lives)
    return plan.label_lives(None)
