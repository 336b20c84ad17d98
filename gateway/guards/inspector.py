"""Runs guards in order, without holding up other calls."""

import asyncio
from collections.abc import Sequence

import structlog
from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from gateway.activity.events import Ran
from gateway.guards.inspection import Block, Inspection
from gateway.guards.messages import content_of
from gateway.guards.service import ScanningServices, ServiceFailed
from gateway.guards.workers import Workers
from gateway.policy.guard_model import Check, Guard
from gateway.protocol.errors import Refusal, quoted
from gateway.protocol.fields import Fields, encode, fields_of, read, size_of

log = structlog.get_logger()

# Up to these sizes, the event loop itself looks for a hint of a find, and goes through the content.
GLANCE_BYTES, INLINE_BYTES = 65_536, 2048

_RAN: dict[Ran, str] = {
    "no": "It did not run.",
    "yes": "The request did run, so do not repeat it as it is.",
    "maybe": "The request may have run, so check its effect before you repeat it.",
}
_GIVE_UP = "Tell the user, and do not try to get around this."
_ASK_FOR_LESS = "Try a smaller part at a time, if the tool allows that."


class ScanContext(Struct, frozen=True):
    """What a service is told beside the content."""

    check: Check
    kind: str  # arguments, result, error, question or notification
    principal: str | None
    upstream: str
    tool: str | None  # or a prompt, or a URI
    arguments: Raw | None = None


class Inspector:
    def __init__(self, services: ScanningServices, workers: Workers) -> None:
        self._services = services
        self._workers = workers

    async def inspect(self, guards: Sequence[Guard], occasion: ScanContext, fields: Fields) -> Inspection:
        inspection = Inspection(occasion.check, fields)
        for place, guard in enumerate(guards):
            if guard.url is None:
                await self._apply(guard, inspection)
            elif await self._consult(guard, occasion, inspection):
                # A replacement must not bring back what an earlier guard would have stopped.
                for earlier in guards[:place]:
                    if earlier.url is None and earlier.action != "flag" and inspection.block is None:
                        await self._apply(earlier, inspection)
            if inspection.block is not None:
                break
        if inspection.block is not None and inspection.block.said:
            inspection.block = replace(
                inspection.block, said=await self._quotable(guards, inspection.block.said)
            )
        return inspection

    async def fault_of(self, guard: Guard) -> str | None:
        """What goes wrong when its service is asked about a sample."""
        sample = {"content": [{"type": "text", "text": "A test by mcp-gateway check"}]}
        occasion = ScanContext("results", "result", None, "check", None)
        try:
            if guard.url is not None:
                await self._services.ask(guard, encode(asdict(occasion) | {"result": sample}))
        except ServiceFailed as failure:
            return str(failure)
        return None

    async def _quotable(self, guards: Sequence[Guard], reason: str) -> str | None:
        """A service's reason may quote what another guard would have stopped."""
        inspection = Inspection("results", fields_of(message=reason))
        for guard in guards:
            if (guard.find or guard.patterns) and inspection.block is None:
                await self._apply(guard, inspection)
        return None if inspection.block else read(inspection.fields["message"], str)

    async def _apply(self, guard: Guard, inspection: Inspection) -> None:
        size = size_of(inspection.fields)
        if size <= GLANCE_BYTES or guard.max_bytes:
            is_clear = inspection.is_clear_at_a_glance(guard)
        else:  # with an operator's pattern even that may take long
            is_clear = not guard.patterns and await asyncio.to_thread(inspection.is_clear_at_a_glance, guard)
        if not is_clear and size <= INLINE_BYTES:
            inspection.apply(guard)
        elif not is_clear:
            await self._workers.apply(guard, inspection)

    async def _consult(self, guard: Guard, occasion: ScanContext, inspection: Inspection) -> bool:
        """True if the service has replaced the content."""
        if not (content := content_of(inspection.fields)):
            return False
        if "isError" in inspection.fields:
            content = content | {"isError": inspection.fields["isError"]}
        shown = {"result": content} if occasion.check == "results" else {"result": None, **content}
        body = asdict(occasion) | shown
        try:
            return inspection.take(guard, await self._services.ask(guard, encode(body)))
        except ServiceFailed as failure:
            log.warning("a guard's service failed", guard=guard.name, reason=str(failure))
            inspection.fail(guard, str(failure))
            return False


def blocked(block: Block, what: str, ran: Ran) -> Refusal:
    """What a service said is in the advice, which no event keeps."""
    cause = f"The guard '{block.guard}' has blocked {what}: {block.why}"
    advice = f"{_RAN[ran]} {_ASK_FOR_LESS if block.is_for_size else _GIVE_UP}"
    said = f" The service's reason: {quoted(block.said)}" if block.said else ""
    return Refusal("blocked", cause, advice + said, guard=block.guard, ran=ran)


def log_findings(inspection: Inspection, principal: str | None, upstream: str) -> None:
    """For a request that has no event."""
    for finding in inspection.findings:
        log.info("a guard fired", **asdict(finding), principal=principal, upstream=upstream)
