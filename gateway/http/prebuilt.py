"""The response to nearly every call, with a head that is built once a second rather than for each."""

import time
from email.utils import formatdate
from functools import lru_cache

from aiohttp import HttpVersion11, web


class FixedHeaders(dict[str, str]):
    """They are written unchecked, so they must be constants."""

    def __init__(self, headers: dict[str, str]) -> None:
        super().__init__(headers)
        self.lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())


class PrebuiltResponse(web.StreamResponse):
    """A 200 with a whole body. It sends no `on_response_prepare`, and so gets no headers for CORS."""

    def __init__(self, request: web.Request, headers: FixedHeaders, body: bytes) -> None:
        super().__init__()
        self._writer = request.writer
        self._message = b"%b%d\r\n\r\n%b" % (_head(headers.lines, int(time.time())), len(body), body)

    @staticmethod
    def suits(request: web.Request) -> bool:
        return request.keep_alive and request.version == HttpVersion11 and "Origin" not in request.headers

    @property
    def keep_alive(self) -> bool:
        return True

    async def prepare(self, request: web.BaseRequest) -> None:
        """The head goes out with the body."""

    async def write_eof(self, data: bytes = b"") -> None:
        await self._writer.write_eof(self._message)


@lru_cache(maxsize=4)
def _head(lines: str, second: int) -> bytes:
    return f"HTTP/1.1 200 OK\r\n{lines}Date: {formatdate(second, usegmt=True)}\r\nContent-Length: ".encode()
