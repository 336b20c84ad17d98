"""The one point that everything from an upstream passes on its way to a client, apart from its lists.

That is: the results and errors of tools, tasks, prompts, resources, completions and extensions; progress,
logs and questions during any of those; resource updates; what a server says outside any call; and the
reason why it is down.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.policy.plan import Subject
from gateway.protocol.call import Call, Caller, Notify, Question, Result, refusal_error
from gateway.protocol.errors import PeerError, Refusal
from gateway.protocol.fields import Fields
from gateway.protocol.messages import Notification
from gateway.protocol.tools import ToolTraits
from gateway.upstream.notifier import Notice
from gateway.upstream.server import Upstream

# A Refusal is the gateway's own, but may quote what the server said.
Content = TypeVar("Content", Result, Question, PeerError, Refusal)


class Origin(Struct, frozen=True):
    upstream: str
    principal: str | None  # whom it is for; None is everyone
    subject: Subject | None = None  # the tool, prompt or resource that it comes from, if there is one


class ContentFilter(Protocol):
    def applies(self, origin: Origin) -> bool: ...

    async def content(self, origin: Origin, content: Content) -> Content:
        """What the client gets instead. To withhold it, raise a Refusal that admits the call may have run."""

    def notification(self, origin: Origin, notification: Notification) -> Notification | None:
        """None withholds it. It neither waits nor raises: its connection may serve many callers."""


class ContentFilters:
    """Each that applies sees the content in turn. With none, this costs a call nothing."""

    def __init__(self, filters: Sequence[ContentFilter]) -> None:
        self._filters = tuple(filters)

    def call(
        self, upstream: Upstream, call: Call, subject: Subject | None = None, traits: ToolTraits | None = None
    ) -> Awaitable[Result]:
        if self._filters and (applied := self._for(Origin(upstream.name, call.caller.principal.id, subject))):
            return applied.call(upstream, call, traits)
        return upstream.call(call, traits)

    async def watch(
        self, upstream: Upstream, caller: Caller, uri: str, notify: Notify
    ) -> Callable[[], object]:
        if (applied := self._for(Origin(upstream.name, caller.principal.id))) is None:
            return await upstream.watch(caller, uri, notify)
        async with applied.errors():
            return await upstream.watch(caller, uri, _FilteredNotify(applied, notify))

    def errors(self, caller: Caller, subject: Subject) -> AbstractAsyncContextManager[None]:
        """Goes around whatever may fail in a server's own words before anything is sent to it."""
        applied = self._for(Origin(subject.upstream, caller.principal.id, subject))
        return applied.errors() if applied else nullcontext()

    def announce(self, deliver: Callable[[Notice], None], notice: Notice) -> None:
        applied = self._for(Origin(notice.upstream, notice.principal)) if notice.upstream else None
        if notification := applied.notification(notice.notification) if applied else notice.notification:
            deliver(replace(notice, notification=notification))

    def _for(self, origin: Origin) -> "_Applied | None":
        filters = tuple(each for each in self._filters if each.applies(origin))
        return _Applied(origin, filters) if filters else None


class _Applied(Struct, frozen=True):
    origin: Origin
    filters: tuple[ContentFilter, ...]

    async def call(self, upstream: Upstream, call: Call, traits: ToolTraits | None) -> Result:
        async def ask(question: Question) -> Fields:
            assert call.ask is not None
            try:
                question = await self.content(question)
            except Refusal as refusal:
                raise refusal_error(refusal) from None
            return await call.ask(question)

        filtered = replace(call, notify=_FilteredNotify(self, call.notify), ask=ask if call.ask else None)
        async with self.errors():
            result = await upstream.call(filtered, traits)
        return await self.content(result)

    @asynccontextmanager
    async def errors(self) -> AsyncIterator[None]:
        try:
            yield
        except PeerError as error:
            raise await self.content(error) from None
        except Refusal as refusal:
            raise await self.content(refusal) from None

    async def content(self, content: Content) -> Content:
        for each in self.filters:
            content = await each.content(self.origin, content)
        return content

    def notification(self, notification: Notification) -> Notification | None:
        for each in self.filters:
            if (passed := each.notification(self.origin, notification)) is None:
                return None
            notification = passed
        return notification


class _FilteredNotify(Struct, frozen=True):
    """Those for one listener are equal, so an update that fits two of its subscriptions is sent once."""

    applied: _Applied
    notify: Notify

    def __call__(self, notification: Notification) -> None:
        if passed := self.applied.notification(notification):
            self.notify(passed)
