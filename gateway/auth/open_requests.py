"""Ends the open requests of a credential that has stopped being valid."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.auth.access import Access, BadCredential, Expired
from gateway.auth.authenticator import Authenticator
from gateway.auth.revocations import Revocations
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.outbound.oauth import ProviderError
from gateway.store.contract import StoreError

T = TypeVar("T")
CHECK_SECONDS = 0.3
MAX_CHECKS_PER_ROUND = 2000


class Withdrawn(Exception):
    """The request's credential is no longer valid."""


class OpenRequest(Struct, eq=False):
    """A request that is being served, and the credential that it came with."""

    access: Access
    secret: str | None
    checked: int  # as of which of the authenticator's changes
    # It has no end of its own. Only such a stream ends when a token expires: a call may finish.
    is_stream: bool = False
    withdrawn: bool = False
    tasks: set[asyncio.Task[Any]] = set()  # the request's own, and those of its calls


class OpenRequests:
    """However many streams are open, they cost no read of the store until a credential is changed."""

    def __init__(
        self, authenticator: Authenticator, revocations: Revocations, clock: Clock, background: Background
    ) -> None:
        self._authenticator = authenticator
        self._revocations = revocations
        self._clock = clock
        self._background = background
        self._open: set[OpenRequest] = set()
        self._checking: set[str | None] = set()
        self._changed = asyncio.Event()
        authenticator.changes.connect(self._changed.set)

    async def run(self, open_request: OpenRequest, work: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._add(open_request, task)
        try:
            return await work
        except asyncio.CancelledError:
            if open_request.withdrawn and not task.uncancel():
                raise Withdrawn from None
            raise
        finally:
            self._remove(open_request, task)

    def adopt(self, open_request: OpenRequest, task: asyncio.Task[Any]) -> None:
        """For a call that can outlive its request, and must not outlive that request's credential."""
        self._add(open_request, task)
        task.add_done_callback(lambda _: self._remove(open_request, task))

    async def watch_forever(self) -> None:
        while True:
            await self._clock.wait(self._changed, CHECK_SECONDS)
            self._changed.clear()
            changes, now = self._authenticator.changes.count, self._clock.now()
            due: dict[str | None, list[OpenRequest]] = {}
            for open_request in self._open:
                if open_request.checked != changes or (
                    open_request.is_stream and open_request.access.expires <= now
                ):
                    due.setdefault(open_request.secret, []).append(open_request)
            # Each by itself, so that a slow identity provider delays no revocation.
            for secret in list(due.keys() - self._checking)[:MAX_CHECKS_PER_ROUND]:
                self._checking.add(secret)
                self._background.spawn(self._recheck(secret, due[secret], changes), expected=(StoreError,))

    def _add(self, open_request: OpenRequest, task: asyncio.Task[Any]) -> None:
        open_request.tasks.add(task)
        self._open.add(open_request)

    def _remove(self, open_request: OpenRequest, task: asyncio.Task[Any]) -> None:
        open_request.tasks.remove(task)
        if not open_request.tasks:
            self._open.remove(open_request)

    async def _recheck(self, secret: str | None, open_requests: list[OpenRequest], changes: int) -> None:
        earlier, access, may_finish = open_requests[0].access, None, False
        try:
            access = await self._authenticator.verify(secret)
        except (BadCredential, ProviderError) as error:
            # Neither an expiry nor the provider's outage is a reason to cut a call off.
            blameless = isinstance(error, Expired | ProviderError) or earlier.expires <= self._clock.now()
            may_finish = blameless and not await self._revocations.is_withdrawn(earlier.principal)
        finally:
            self._checking.discard(secret)
        for open_request in open_requests:
            open_request.checked = changes
            if access is not None and _still_covers(access.principal, open_request):
                open_request.access = replace(access, principal=open_request.access.principal)
            elif (open_request.is_stream or not may_finish) and not open_request.withdrawn:
                open_request.withdrawn = True
                for task in open_request.tasks:
                    task.cancel()


def _still_covers(now: Principal, open_request: OpenRequest) -> bool:
    """A call goes on unless its credential has lost something. A stream ends on any change, to open anew."""
    then = open_request.access.principal
    if open_request.is_stream or now.id != then.id:
        return now.rights == then.rights
    return set(now.groups) >= set(then.groups) and set(now.roles) >= set(then.roles)
