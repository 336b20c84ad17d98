"""Hears from Slack over a connection that the gateway opens."""

import asyncio
import random
from contextlib import suppress
from typing import Any

import aiohttp
import structlog
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.async_client import AsyncBaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest
from slack_sdk.socket_mode.response import SocketModeResponse

from gateway.base.clock import Clock
from gateway.base.errors import Busy
from gateway.slack.api import SILENT, WAIT_SECONDS, SlackApi, SlackError
from gateway.slack.interactions import Interactions

log = structlog.get_logger()

LOOK_SECONDS = 0.5
MAX_WAIT_SECONDS = 60.0
_ROUTINE = (None, "warning", "refresh_requested")  # reasons for the end of a connection


class _Connection(SocketModeClient):
    """It leaves reconnecting to its owner. The SDK's own has no backoff, tries a single-use URL again
    for ever, and goes on after it is closed."""

    ended: str | None = None  # why

    async def run_message_listeners(self, message: dict[str, Any], raw_message: str) -> None:
        if message.get("type") == "disconnect":
            self.ended = str(message.get("reason"))
        else:
            await super().run_message_listeners(message, raw_message)


class SocketMode:
    def __init__(self, app_token: str, api: SlackApi, interactions: Interactions, clock: Clock) -> None:
        self._app_token = app_token
        self._api = api
        self._interactions = interactions
        self._clock = clock
        self._stopping = asyncio.Event()
        self._connections: list[_Connection] = []

    def stop(self) -> None:
        """Slack then sends everything to the other replicas."""
        self._stopping.set()

    async def run(self) -> None:
        wait = 0.0
        try:
            while not self._stopping.is_set():
                began, pause = self._clock.now(), None
                try:
                    await self._until_ended(await self._connect())
                except SlackError as error:
                    log.warning("cannot connect to Slack, so no vote arrives from there", reason=str(error))
                    pause = error.pause
                has_lasted = self._clock.now() - began > MAX_WAIT_SECONDS
                wait = 0 if has_lasted else min(2 * wait or 1, MAX_WAIT_SECONDS)
                await self._clock.wait(self._stopping, pause or wait * random.uniform(0.5, 1))
        finally:
            await self._close_all_but(0)

    async def _connect(self) -> _Connection:
        """Slack announces the end of a connection, so the old one serves until the new one is open."""
        url = await self._api.socket_url()
        client = _Connection(self._app_token, SILENT, self._api.client, auto_reconnect_enabled=False)
        self._connections.append(client)
        client.wss_uri, client.proxy = url, self._api.proxy_for(url)
        client.socket_mode_request_listeners.append(self._acknowledge)
        try:
            async with self._clock.timeout(WAIT_SECONDS):
                await client.connect()  # type: ignore[no-untyped-call]
        except TimeoutError:
            await self._close_all_but(0)
            raise SlackError(f"its socket did not open within {WAIT_SECONDS:g} s") from None
        log.info("connected to Slack")
        await self._close_all_but(1)
        return client

    async def _until_ended(self, client: _Connection) -> None:
        while client.ended is None and not self._stopping.is_set() and await client.is_connected():
            await self._clock.wait(self._stopping, LOOK_SECONDS)
        if client.ended not in _ROUTINE:
            await self._close_all_but(0)
            raise SlackError(f"it has ended the connection: {client.ended}")

    async def _close_all_but(self, newest: int) -> None:
        while len(self._connections) > newest:
            await self._connections.pop(0).close()  # type: ignore[no-untyped-call]

    async def _acknowledge(self, client: AsyncBaseSocketModeClient, request: SocketModeRequest) -> None:
        """Slack tells the person if there is no acknowledgement."""
        with suppress(Busy, ConnectionError, aiohttp.ClientError):
            answer = await self._interactions.answer(request.payload)
            await client.send_socket_mode_response(SocketModeResponse(request.envelope_id, answer))
