"""Runs an approved call, one round at a time, in a task that outlives the request that set it off."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.events import Outcome
from gateway.activity.recorder import Recorder, Trail, outcome_of
from gateway.approvals.decision import Case, Ending, IllegalStep, Run, Stale
from gateway.approvals.receipts import not_sent, refusal_for
from gateway.approvals.store import Ledger, Revised
from gateway.approvals.voiding import Voiding
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.cluster.relay import Relay
from gateway.protocol.call import Call, Caller, Handler
from gateway.protocol.capabilities import NO_CAPABILITIES, client_capabilities
from gateway.protocol.errors import PeerError, Refusal, RpcError
from gateway.protocol.fields import Fields, fields_of, opened, read
from gateway.protocol.messages import ErrorBody
from gateway.protocol.versions import MODERN
from gateway.store.contract import StoreError, Write

log = structlog.get_logger()

# The approver saw the arguments and nothing else, so of `_meta` only these go along.
_HARMLESS_META = ("progressToken", "traceparent", "tracestate")
STORE_RETRIES, STORE_RETRY_SECONDS = 600, 1.0
_LOST = "The gateway process that was running it stopped"
_STOPPED = "The credential that was running it was revoked or removed"
_UNSENT = ("upstream_unavailable", "denied")  # the refusals of a call that certainly did not run

# Checks a decision against today's catalog and policy, and gives the function that sends its call.
# Raises Stale if the approval no longer holds, and Refusal if the call cannot be sent just now.
Prepare = Callable[[Caller, Case], Awaitable[Handler]]


class Standing(Struct, frozen=True):
    case: Case
    ending: Ending | None = None  # if it is at hand


class Attendance(Struct):
    """Whether the request that opened the decision is still there, so that its own event will tell."""

    own: bool


class Runner:
    prepare: Prepare

    def __init__(
        self,
        ledger: Ledger,
        voiding: Voiding,
        recorder: Recorder,
        relay: Relay,
        clock: Clock,
        calls: Background,
    ) -> None:
        self._ledger = ledger
        self._voiding = voiding
        self._recorder = recorder
        self._relay = relay
        self._clock = clock
        self._calls = calls
        self._running: Counter[str] = Counter()
        self._sending: dict[asyncio.Timeout, Principal] = {}  # each can be cut short

    async def advance(
        self, call: Call, case: Case, attendance: Attendance, answers: Fields | None = None
    ) -> asyncio.Future[Standing | None]:
        """Start the call, or resume it with `answers`. The future gives None if another request did."""
        caller = replace(call.caller, capabilities=call.caller.capabilities.without_tasks())
        if (run := case.run) is not None:
            capabilities = client_capabilities(run.capabilities, "modern")
            caller = replace(caller, version=run.version, capabilities=capabilities, session=run.session)
        params = {"arguments": case.decision.arguments}
        if run is not None:
            params |= fields_of(inputResponses=answers or None, requestState=run.state)
        meta = {key: call.meta[key] for key in _HARMLESS_META if key in call.meta}
        approved = Call(caller, "tools/call", params, meta, call.notify, size=len(case.decision.arguments))
        ended: asyncio.Future[Standing | None] = asyncio.get_running_loop().create_future()
        try:
            send = await self.prepare(caller, case)
        except Stale as stale:
            raise refusal_for(await self._voiding.cancel(case, stale)) from None
        self._calls.spawn(self._round(approved, case, send, attendance, ended))
        return ended

    async def stop_all(self, is_withdrawn: Callable[[Principal], Awaitable[bool]]) -> None:
        for scope, principal in list(self._sending.items()):
            if await is_withdrawn(principal) and scope in self._sending and not scope.expired():
                scope.reschedule(0)

    async def observe(self, before: Case | None, case: Case) -> Revised:
        """A call that is given up in the middle of its questions has still run in part."""
        abandoned = before and before.decision.status == "awaiting_input" and not case.decision.is_open
        return case, self._event_without_result(case, "cancelled") if abandoned else ()

    def _event_without_result(self, case: Case, outcome: Outcome) -> list[Write]:
        caller = Caller(case.requester, case.run.version if case.run else MODERN, NO_CAPABILITIES)
        call = Call(caller, "tools/call", {"arguments": case.decision.arguments})
        return self._recorder.execution(trail_of(call, case), outcome, None)

    async def check(self, decision_id: str) -> None:
        """The due job of a decision: reading it expires it, and a run whose process has gone is lost."""
        case = await self._ledger.get(decision_id)
        if case is None or case.decision.status != "running" or (run := case.run) is None:
            return
        here = run.node == self._relay.node
        if not (decision_id in self._running if here else await self._relay.is_alive(run.node)):
            event = self._event_without_result(case, "upstream_error")
            await self._ledger.change(
                decision_id,
                lambda now: (now.after("lose", note=_LOST), event) if now == case else (now, ()),
            )

    async def _round(
        self,
        call: Call,
        seen: Case,
        send: Handler,
        attendance: Attendance,
        ended: asyncio.Future[Standing | None],
    ) -> None:
        decision_id = seen.decision.id
        self._running[decision_id] += 1
        try:
            if (case := await self._begin(call.caller, seen)) is not None:
                trail = trail_of(call, case)
                try:
                    revised, ending, outcome = await self._perform(call, case, send)
                except Refusal as refusal:
                    unsent = not_sent(case, refusal.code, refusal.cause)
                    restored = replace(
                        case.after("ask" if seen.run else "abort"), run=seen.run, requester=seen.requester
                    )
                    await self._store(case, (restored, ()), lambda: _give(ended, unsent))
                    return
                writes = (
                    [self._ledger.endings.keep(case.decision, ending)]
                    if ending.result or ending.error
                    else []
                )
                event: Sequence[Write] = ()
                if not revised.decision.is_open and not attendance.own:
                    event = self._recorder.execution(trail, outcome, ending.result)
                await self._store(
                    case, (revised, [*writes, *event]), lambda: _give(ended, Standing(revised, ending))
                )
        except StoreError as error:
            _give(ended, error)
        finally:
            self._running -= Counter([decision_id])
            _give(ended, None)

    async def _begin(self, caller: Caller, seen: Case) -> Case | None:
        """Of all who try with the same approval or the same ticket, one wins."""
        run = Run(
            self._relay.node,
            caller.version,
            caller.capabilities.declared,
            caller.session,
            seen.run.round + 1 if seen.run else 0,
        )

        def begin(case: Case) -> Revised:
            if (case.run and case.run.ticket) != (seen.run and seen.run.ticket):
                raise IllegalStep(case.decision)
            return replace(
                case.after("resume" if seen.run else "start"), run=run, requester=caller.principal
            ), ()

        try:
            return await self._ledger.change(seen.decision.id, begin)
        except IllegalStep:
            return None

    async def _perform(self, call: Call, case: Case, send: Handler) -> tuple[Case, Ending, Outcome]:
        """Raises the Refusal of a call that certainly did not run."""
        assert case.run is not None
        scope = asyncio.timeout(None)
        self._sending[scope] = call.caller.principal
        try:
            async with scope:
                result = await send(call)
        except TimeoutError:
            if not scope.expired():
                raise
            return case.after("lose", note=_STOPPED), Ending(), "cancelled"
        except PeerError as error:
            return case.after("fail"), Ending(error=ErrorBody.of(error)), "upstream_error"
        except Refusal as refusal:
            if refusal.code in _UNSENT:
                raise
            return case.after("lose", note=refusal.cause), Ending(), "upstream_error"
        except (RpcError, StoreError) as error:
            note = str(error) if isinstance(error, RpcError) else "The gateway's store failed while it ran"
            return case.after("lose", note=note), Ending(), "upstream_error"
        finally:
            del self._sending[scope]
        if result.kind != "input_required":
            return case.after("complete"), Ending(result), outcome_of(result)
        run = replace(
            case.run,
            ticket=f"{case.decision.id}.{secrets.token_hex(16)}",
            state=read(result.fields.get("requestState"), str),
            questions=opened(result.fields.get("inputRequests")),
        )
        asking = case.after("ask", expires_at=self._clock.moment(self._ledger.settings.expire))
        return replace(asking, run=run), Ending(), "input_required"

    async def _store(self, running: Case, revised: Revised, tell: Callable[[], None]) -> None:
        """The call has run, so its requester is told even while the store is down."""
        for _ in range(STORE_RETRIES):
            try:
                await self._ledger.change(
                    running.decision.id, lambda now: revised if now == running else (now, ())
                )
                return
            except StoreError:
                pass
            finally:
                tell()
            await self._clock.sleep(STORE_RETRY_SECONDS)
        log.error("cannot store the result of an approved call", decision_id=running.decision.id)


def trail_of(call: Call, case: Case) -> Trail:
    held = case.decision
    return Trail(call, held.upstream, held.tool, held.rule, held.id, held.decided_by)


def _give(ended: asyncio.Future[Standing | None], outcome: Standing | Exception | None) -> None:
    if ended.done():
        return
    if isinstance(outcome, Exception):
        ended.set_exception(outcome)
        ended.exception()  # or asyncio would complain, if the request has gone
    else:
        ended.set_result(outcome)
