"""The HTTP+SSE transport of revision 2024-11-05: one long GET brings everything, and POSTs carry ours."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from yarl import URL

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.protocol import sse
from gateway.protocol.fields import encode
from gateway.protocol.lines import Oversized
from gateway.protocol.messages import Message
from gateway.upstream.errors import Declined, SessionLost, UpstreamError
from gateway.upstream.transports.channel import Channel
from gateway.upstream.transports.http_client import HttpClient, status_error
from gateway.upstream.transports.http_pool import Broken, HttpResponse
from gateway.upstream.transports.inflow import ArrivingMessage, pause_after


class HttpSse(Channel):
    def __init__(
        self, upstream: str, client: HttpClient, owner: Callable[[], Principal], stream: HttpResponse
    ) -> None:
        super().__init__(upstream, ArrivingMessage(client.in_flight, owner().id))
        self._client = client
        self._owner = owner
        self._stream = stream
        self._endpoint: URL | None = None
        self._started = asyncio.Event()
        self._reader = Background()
        self._reader.spawn(self._read())

    @classmethod
    async def start(cls, upstream: str, client: HttpClient, owner: Callable[[], Principal]) -> "HttpSse":
        stream = await client.open(owner(), "GET", {"Accept": sse.CONTENT_TYPE})
        if not stream.is_stream:
            stream.release()
            raise Declined(f"opened no event stream (HTTP {stream.status})", stream.status)
        return cls(upstream, client, owner, stream)

    async def _write(self, message: Message) -> None:
        await self._started.wait()
        if self._end is not None:
            raise SessionLost(self._end)
        headers = {"Content-Type": "application/json"}
        with await self._client.open(
            self._owner(), "POST", headers, encode(message), self._endpoint
        ) as response:
            if response.status == 404:
                raise SessionLost("has forgotten its session", 404)
            if response.status >= 300:
                raise status_error(response.status)
            with suppress(Broken):
                await response.next_chunk()

    async def _read(self) -> None:
        parser = sse.EventParser(self._client.limit)
        reason = "ended its stream"
        try:
            while chunk := await self._stream.next_chunk():
                started = time.perf_counter()
                await pause_after(self._take(parser.feed(chunk)), started)
                await self._wait_for_room(parser)
        except UpstreamError as error:
            reason = str(error)
        finally:
            self._arriving.finish(None)
            self._ended(reason)
            self._started.set()

    def _take(self, events: list[sse.SseEvent]) -> int:
        for event in events:
            if event.name == "endpoint" and not isinstance(event.data, Oversized):
                self._endpoint = self._client.within_origin(event.data.decode(errors="replace"))
                self._started.set()
        return self._incoming([event.data for event in events if event.name == "message"])

    async def close(self) -> None:
        self._ended("was disconnected")
        await self._reader.close()
        self._stream.release()
