"""The load generator and the upstream, on bare sockets so that neither is the bottleneck."""

import asyncio
import re
import statistics
import sys
import time

import msgspec
import uvloop

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_SESSION = re.compile(rb"mcp-session-id: *(\S+)", re.IGNORECASE)


class Messages(asyncio.Protocol):
    """Splits a connection into HTTP messages that state their length."""

    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        while (split := self.buffer.find(b"\r\n\r\n")) >= 0:
            length = _LENGTH.search(self.buffer, 0, split)
            end = split + 4 + (int(length[1]) if length else 0)
            if len(self.buffer) < end:
                return
            head, body = self.buffer[:split], self.buffer[split + 4 : end]
            del self.buffer[:end]
            self.message(head, body)


class EchoServer(Messages):
    """An MCP server of one era, with the tool `echo` and as many more as are wanted."""

    def __init__(self, kind, tools):
        """Its kind is an era, or `sessioned` for a legacy one that keeps state."""
        self.session = b"Mcp-Session-Id: one\r\n" if kind == "sessioned" else b""
        self.era, self.names = (
            "modern" if kind == "modern" else "legacy",
            ["echo", *(f"tool_{n}" for n in range(1, tools))],
        )

    def message(self, head, body):
        request = msgspec.json.decode(body) if body else {}
        if "id" not in request:
            status = b"202 Accepted" if head.startswith(b"POST") else b"405 Method Not Allowed"
            self.transport.write(b"HTTP/1.1 %b\r\nContent-Length: 0\r\n\r\n" % status)
            return
        result = self.answer(request["method"], request.get("params"))
        outcome = {"error": {"code": -32601, "message": "no"}} if result is None else {"result": result}
        reply = msgspec.json.encode({"jsonrpc": "2.0", "id": request["id"], **outcome})
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % len(reply)
        self.transport.write(head + self.session + b"\r\n" + reply)

    def answer(self, method, params):
        modern = {"resultType": "complete"} if self.era == "modern" else {}
        modern |= {"ttlMs": 60_000, "cacheScope": "public"} if modern and method != "tools/call" else {}
        if method == "tools/call":
            text = params["arguments"]["text"] * params["arguments"]["times"]
            text = text.join(params["arguments"].get("around", ("", "")))
            return {"content": [{"type": "text", "text": text}], **modern}
        if method == "tools/list":
            schema = {
                "type": "object",
                "properties": {"text": {"type": "string"}, "times": {"type": "integer"}},
            }
            tools = [
                {"name": name, "description": "Says it back. " * 10, "inputSchema": schema}
                for name in self.names
            ]
            return {"tools": tools, **modern}
        if method == "server/discover" and modern:
            return {"supportedVersions": [MODERN], "capabilities": {"tools": {}}, **modern}
        if method == "initialize" and not modern:
            about = {"name": "echo", "version": "1"}
            return {"protocolVersion": LEGACY, "capabilities": {"tools": {}}, "serverInfo": about}
        return None


class Client(Messages):
    def __init__(self, port, era, tool, key, path):
        self.era, self.tool, self.path, self.reply = era, tool, path.encode(), None
        self.headers = (
            f"Host: 127.0.0.1:{port}\r\nAuthorization: Bearer {key}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
        ).encode()

    def message(self, head, body):
        self.took = time.perf_counter() - self.sent
        self.reply.set_result((head, body))

    def connection_lost(self, error):
        if self.reply is not None and not self.reply.done():
            self.reply.set_exception(ConnectionError("the connection closed before the reply"))

    async def request(self, number, method, params):
        body = msgspec.json.encode({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        head, reply = await self.send(method, body)
        return head, msgspec.json.decode(reply.removeprefix(b"event: message\ndata: "))

    async def send(self, method, body, verb=b"POST"):
        named = b"Mcp-Method: %b\r\n" % method.encode() if self.era == "modern" else b""
        head = b"%b %b HTTP/1.1\r\n%b%bContent-Length: %d\r\n\r\n" % (
            verb,
            self.path,
            self.headers,
            named,
            len(body),
        )
        self.reply, self.sent = asyncio.get_running_loop().create_future(), time.perf_counter()
        self.transport.write(head + body)
        return await self.reply

    async def listen(self):
        """Open this era's standing stream."""
        params = {"notifications": {"toolsListChanged": True}, **self.meta}
        body = msgspec.json.encode(
            {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen", "params": params}
        )
        opening = ("subscriptions/listen", body) if self.era == "modern" else ("", b"", b"GET")
        head, _ = await self.send(*opening)
        assert head.startswith(b"HTTP/1.1 200") and b"text/event-stream" in head

    async def start(self):
        self.meta = {}
        if self.era == "modern":
            self.headers += f"MCP-Protocol-Version: {MODERN}\r\n".encode()
            self.headers += f"Mcp-Name: {self.tool}\r\n".encode() if self.tool else b""
            prefix = "io.modelcontextprotocol/"
            self.meta = {"_meta": {f"{prefix}protocolVersion": MODERN, f"{prefix}clientCapabilities": {}}}
            return
        about = {"name": "load", "version": "1"}
        head, _ = await self.request(
            0, "initialize", {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": about}
        )
        self.headers += b"MCP-Protocol-Version: %b\r\nMcp-Session-Id: %b\r\n" % (
            LEGACY.encode(),
            _SESSION.search(head)[1],
        )

    @classmethod
    async def connect(cls, port, era, tool, key, path="/mcp"):
        _, client = await asyncio.get_running_loop().create_connection(
            lambda: cls(port, era, tool, key, path), "127.0.0.1", port
        )
        await client.start()
        return client

    async def call(self, number, arguments):
        _, reply = await self.request(
            number, "tools/call", {"name": self.tool, "arguments": arguments, **self.meta}
        )
        if reply.get("id") != number or "result" not in reply:
            raise AssertionError(f"wrong reply: {reply}")
        return reply["result"]

    async def echo(self, number, text, times=1):
        result = await self.call(number, {"text": text, "times": times})
        if result.get("content") != [{"type": "text", "text": text * times}]:
            raise AssertionError(f"wrong result: {str(result)[:500]}")

    async def call_until(self, deadline, latencies):
        number = 0
        while (started := time.perf_counter()) < deadline:
            number += 1
            await self.echo(number, f"hello {id(self)} {number}")
            latencies.append(time.perf_counter() - started)


async def measure(port, era, tool, key, connections, seconds):
    """Calls made, calls a second, and median latency in seconds. Every reply is checked."""
    clients, latencies = [await Client.connect(port, era, tool, key) for _ in range(connections)], []
    started = time.perf_counter()
    async with asyncio.timeout(seconds + 30):
        await asyncio.gather(*(client.call_until(started + seconds, latencies) for client in clients))
    elapsed = time.perf_counter() - started
    for client in clients:
        client.transport.close()
    return len(latencies), len(latencies) / elapsed, statistics.median(latencies)


async def serve_echo(port, era, tools):
    server = await asyncio.get_running_loop().create_server(lambda: EchoServer(era, tools), "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve_echo(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
