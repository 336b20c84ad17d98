"""The HTTP+SSE transport of revision 2024-11-05: one long GET brings everything, and POSTs carry ours."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from yarl import URL

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.outbound.urls import as_written
from gateway.protocol import sse
from gateway.protocol.fields import encode
from gateway.protocol.lines import Oversized
from gateway.protocol.messages import Message
from gateway.upstream.errors import NEEDS_OPERATOR, Declined, SessionLost, Unavailable, UpstreamError
from gateway.upstream.transports.channel import Channel
from gateway.upstream.transports.cookies import Cookies
from gateway.upstream.transports.http_client import HttpClient, status_error
from gateway.upstream.transports.http_pool import Broken, HttpResponse
from gateway.upstream.transports.inflow import ArrivingMessage, pause_after


class HttpSse(Channel):
    def __init__(
        self,
        upstream: str,
        client: HttpClient,
        owner: Callable[[], Principal],
        cookies: Cookies,
        stream: HttpResponse,
    ) -> None:
        super().__init__(upstream, ArrivingMessage(client.in_flight, owner().id), client.masked)
        self._client = client
        self._owner = owner
        self._cookies = cookies
        self._stream = stream
        self._has_announced = self._has_posted = False
        self._endpoint: URL | None = None
        self._started = asyncio.Event()
        self._reader = Background()
        self._reader.spawn(self._read())

    @classmethod
    async def start(cls, upstream: str, client: HttpClient, owner: Callable[[], Principal]) -> "HttpSse":
        stream = await client.open(owner(), "GET", {"Accept": sse.CONTENT_TYPE}, cookies := Cookies())
        if not stream.is_stream:
            stream.release()
            raise Declined(f"opened no event stream (HTTP {stream.status})", stream.status)
        return cls(upstream, client, owner, cookies, stream)

    def explain(self, error: UpstreamError) -> None:
        error.speaks_sse = self._has_announced

    async def _write(self, message: Message) -> None:
        await self._started.wait()
        if self._end is not None:
            raise self._lost()
        status = await (
            self._post(message, self._endpoint) if self._has_posted else self._post_first(message)
        )
        if status == 404:
            raise SessionLost("has forgotten its session", 404)
        if status >= 300:
            raise status_error(status)

    async def _post_first(self, message: Message) -> int:
        """Behind an ingress that strips a prefix, the server announces its path without that."""
        assert self._endpoint is not None
        announced, folders = self._endpoint, self._client.url.raw_path.rstrip("/").split("/")[:-1]
        for depth in range(1, max(len(folders), 1) + 1):
            url = as_written(f"{announced.origin()}{'/'.join(folders[:depth])}{announced.raw_path_qs}")
            if (status := await self._post(message, url)) not in (404, 405):
                self._endpoint, self._has_posted = url, True
                return status
        raise Unavailable(
            f"answered HTTP {status} at the path that it announced for messages",
            advice=NEEDS_OPERATOR,
            detail=f"That path is {announced.raw_path}",
        )

    async def _post(self, message: Message, url: URL | None) -> int:
        headers, body = {"Content-Type": "application/json"}, encode(message)
        with await self._client.open(self._owner(), "POST", headers, self._cookies, body, url) as response:
            with suppress(Broken):
                await response.next_chunk()
            return response.status

    async def _read(self) -> None:
        parser = sse.EventParser(self._client.limit)
        reason: UpstreamError | str = "ended its stream"
        try:
            while chunk := await self._stream.next_chunk():
                started = time.perf_counter()
                await pause_after(self._take(parser.feed(chunk)), started)
                await self._wait_for_room(parser)
        except UpstreamError as error:
            reason = error
        finally:
            self._arriving.finish(None)
            self._ended(reason)
            self._started.set()

    def _take(self, events: list[sse.SseEvent]) -> int:
        for event in events:
            if event.name == "endpoint" and not isinstance(event.data, Oversized):
                self._has_announced = True
                self._endpoint = self._client.within_origin(
                    event.data.decode(errors="replace"), self._client.url
                )
                self._started.set()
        return self._incoming([event.data for event in events if event.name == "message"])

    async def close(self) -> None:
        self._ended("was disconnected")
        await self._reader.close()
        self._stream.release()
