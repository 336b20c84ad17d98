"""The one point that everything from an upstream passes on its way to a client, apart from its lists.

That is: the results and errors of tools, tasks, prompts, resources, completions and extensions; progress,
logs and questions during any of those; resource updates; what a server says outside any call; and the
reason why it is down.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.recorder import CallRecord
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.catalog.target import Target
from gateway.pipeline.ordered_notifications import OrderedNotifications
from gateway.policy.plan import Subject
from gateway.protocol.call import Call, Caller, Notify, Question, Result, refusal_error
from gateway.protocol.errors import PeerError, Refusal, RpcError
from gateway.protocol.fields import Fields
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.upstream.adapters.suspended import abandoning
from gateway.upstream.notifier import Notice
from gateway.upstream.server import Upstream

# How long a result waits for the notifications that came before it. The rest are then dropped.
CATCH_UP_SECONDS = 5.0

# A Refusal is the gateway's own, but may quote what the server said.
Content = TypeVar("Content", Result, Question, Notification, PeerError, Refusal)


class Origin(Struct, frozen=True):
    upstream: str
    principal: Principal | None  # whom it is for; None is everyone. Without a subject, only the id counts
    subject: Subject | None = None  # the tool, prompt or resource that it comes from, if there is one
    call: Call | None = None  # that it answers
    record: CallRecord | None = None  # if that has an event
    fixed: tuple[str, ...] | None = ()  # the arguments that the gateway has set in that; None if unknown
    passed: tuple[str, ...] = ()  # for stored content: the fingerprints of the guards that have seen it
    is_private: bool = False  # the call's arguments may be a memory's text, of which no copy is kept


class ContentFilter(Protocol):
    def is_configured(self) -> bool:
        """If not, it applies to nothing. Every call asks, so it must be quick."""

    def applies(self, origin: Origin) -> bool: ...

    async def content(self, origin: Origin, content: Content) -> Content:
        """What the client gets instead. To withhold it, raise a Refusal that admits the call may have run."""


class ContentFilters:
    """Each that applies sees the content in turn. With none, this costs a call nothing."""

    def __init__(self, filters: Sequence[ContentFilter], clock: Clock, background: Background) -> None:
        self._filters = tuple(filters)
        self._clock = clock
        self._background = background
        self._outside_calls = defaultdict[str, OrderedNotifications](lambda: OrderedNotifications(background))

    def call(
        self,
        upstream: Upstream,
        call: Call,
        subject: Subject | None = None,
        target: Target | None = None,
        record: CallRecord | None = None,
    ) -> Awaitable[Result]:
        traits = target.traits if target else None
        if any([each.is_configured() for each in self._filters]):  # noqa: C419  a generator costs more
            fixed = tuple(target.fixed) if target else ()
            if applied := self._for(
                Origin(upstream.name, call.caller.principal, subject, call, record, fixed)
            ):
                return self._call(applied, upstream, call, traits)
        return upstream.call(call, traits)

    async def passed(self, origin: Origin, content: Content) -> Content:
        """For what comes from a built-in tool, or from the store."""
        return await applied.content(content) if (applied := self._for(origin)) else content

    async def watch(
        self, upstream: Upstream, caller: Caller, uri: str, notify: Notify
    ) -> Callable[[], object]:
        origin = Origin(upstream.name, caller.principal)
        async with self._errors(origin):
            return await upstream.watch(caller, uri, _FilteredNotify(self, origin, notify))

    def errors(self, caller: Caller, subject: Subject) -> AbstractAsyncContextManager[None]:
        """Goes around whatever may fail in a server's own words before anything is sent to it."""
        return self._errors(Origin(subject.upstream, caller.principal, subject))

    def announce(self, deliver: Callable[[Notice], None], notice: Notice) -> None:
        if notice.upstream and notice.notification.params:
            origin = Origin(
                notice.upstream, None if notice.principal is None else Principal(notice.principal)
            )
            self.notify(
                origin, lambda passed: deliver(replace(notice, notification=passed)), notice.notification
            )
        else:
            deliver(notice)

    def notify(self, origin: Origin, deliver: Notify, notification: Notification) -> None:
        """For one from outside any call."""
        if applied := self._for(origin):
            self._outside_calls[origin.upstream].add(applied.content, deliver, notification)
        else:
            deliver(notification)

    async def _call(
        self, applied: "_Applied", upstream: Upstream, call: Call, traits: ToolTraits | None
    ) -> Result:
        notifications = OrderedNotifications(self._background)

        async def ask(question: Question) -> Fields:
            assert call.ask is not None
            await self._catch_up(notifications)
            try:
                question = await applied.content(question)
            except Refusal as refusal:
                raise refusal_error(refusal) from None
            return await call.ask(question)

        notify = partial(notifications.add, applied.content, call.notify)
        try:
            result = await upstream.call(replace(call, notify=notify, ask=ask if call.ask else None), traits)
        except (PeerError, Refusal) as error:
            await self._catch_up(notifications)
            raise await applied.error(error) from None
        else:
            if notifications.worker:
                await self._catch_up(notifications)
        finally:
            if notifications.worker:
                notifications.worker.cancel()
        try:
            return await applied.content(result)
        except Refusal:
            is_suspended = result.kind == "input_required" and upstream.era_for(call.caller) == "legacy"
            if is_suspended and (retry := abandoning(call, result)):  # or its server would wait for an answer
                with suppress(RpcError, Refusal):
                    await upstream.call(retry, traits)
            raise

    async def _catch_up(self, notifications: OrderedNotifications) -> None:
        if notifications.worker:
            with suppress(TimeoutError):
                async with self._clock.timeout(CATCH_UP_SECONDS):
                    await asyncio.wait([notifications.worker])

    def _errors(self, origin: Origin) -> AbstractAsyncContextManager[None]:
        return applied.errors() if (applied := self._for(origin)) else nullcontext()

    def _for(self, origin: Origin) -> "_Applied | None":
        filters = [each for each in self._filters if each.is_configured() and each.applies(origin)]
        return _Applied(origin, filters) if filters else None


class _Applied(Struct, frozen=True):
    origin: Origin
    filters: list[ContentFilter]

    @asynccontextmanager
    async def errors(self) -> AsyncIterator[None]:
        try:
            yield
        except (PeerError, Refusal) as error:
            raise await self.error(error) from None

    async def error(self, error: PeerError | Refusal) -> PeerError | Refusal:
        if isinstance(error, PeerError):
            return await self.content(error)
        return error if error.code == "connection_required" else await self.content(error)

    async def content(self, content: Content) -> Content:
        for each in self.filters:
            content = await each.content(self.origin, content)
        return content


class _FilteredNotify(Struct, frozen=True):
    """Those for one listener are equal, so an update that fits two of its subscriptions is sent once."""

    filters: ContentFilters
    origin: Origin
    notify: Notify

    def __call__(self, notification: Notification) -> None:
        self.filters.notify(self.origin, self.notify, notification)
