"""Makes every form safe to send twice. The first copy to claim its place in the store is carried out, on
whichever process it reaches, and the others get its result."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial

import msgspec

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import Busy, RequestError
from gateway.base.sealing import Sealer
from gateway.console.pages.page import FormResult
from gateway.console.sessions import ConsoleSession
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Store, StoreError

TABLE = "console-submissions"
KEPT_SECONDS = 600
WAIT_SECONDS, POLL_SECONDS = 30.0, 0.05
_UNDER_WAY = b""

Act = Callable[[], Awaitable[FormResult]]


class Submissions:
    """A result may hold a new key, so it is stored encrypted under its session's cookie."""

    def __init__(self, store: Store, background: Background, clock: Clock) -> None:
        self._store = store
        self._background = background
        self._clock = clock

    async def once(
        self,
        session: ConsoleSession,
        path: str,
        form: Mapping[str, str],
        act: Act,
    ) -> str:
        """Returns the id of its result. A form that is refused can be sent again."""
        content = msgspec.json.encode((path, form), order="sorted")
        name = hmac.new(session.cookie.encode(), content, "sha256").hexdigest()[:32]
        try:
            async with self._clock.timeout(WAIT_SECONDS):
                await self._until_done(name, partial(self._carry_out, session, path, name, act))
        except TimeoutError:
            raise Busy(
                "under_way", "It is not known yet whether that was done. Look before you try again"
            ) from None
        return name

    async def result(self, session: ConsoleSession, path: str, name: str) -> FormResult | None:
        record = await self._store.get(TABLE, name) if name.isascii() and name.isalnum() else None
        opened = self._sealer(session).open(record.value.decode(), (TABLE, path, name)) if record else None
        return msgspec.json.decode(opened, type=FormResult) if opened else None

    async def _until_done(self, name: str, carry_out: Callable[[], Coroutine[None, None, None]]) -> None:
        while True:
            if (record := await self._store.get(TABLE, name)) is None:
                # Shielded, since a browser drops the first request when it sends the second.
                await asyncio.shield(self._background.spawn(carry_out(), expected=(RequestError, StoreError)))
            elif record.value == _UNDER_WAY:
                await self._clock.sleep(POLL_SECONDS)
            else:
                return

    async def _carry_out(self, session: ConsoleSession, path: str, name: str, act: Act) -> None:
        """After any failure but a refusal the claim stays, since the action may have had its effect."""
        try:
            await self._put(name, _UNDER_WAY, ABSENT)
        except Conflict:
            return
        try:
            notice = await act()
        except RequestError:
            await self._store.commit([Delete(TABLE, name)], durable=False)
            raise
        sealed = self._sealer(session).seal(
            msgspec.json.encode(notice).decode(), (TABLE, path, name), KEPT_SECONDS
        )
        await self._put(name, sealed.encode(), None)

    async def _put(self, name: str, value: bytes, expect: str | None) -> None:
        expires = self._clock.now() + KEPT_SECONDS
        await self._store.commit([Put(TABLE, name, value, expect, expires)], durable=False)

    def _sealer(self, session: ConsoleSession) -> Sealer:
        return Sealer(session.cookie.encode(), self._clock)
