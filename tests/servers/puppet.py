"""An HTTP upstream that does exactly what a test tells it to, and remembers what it was sent."""

import asyncio
import inspect
import itertools
import json
import secrets

from aiohttp import web

from tests.servers.loopback import LoopbackServer

MODERN = "2026-07-28"
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


def tool(name, **extra):
    return {"name": name, "inputSchema": {"type": "object"}, **extra}


def text(words, **extra):
    return {"content": [{"type": "text", "text": words}], **extra}


class Failure(Exception):
    """Raise to answer with a JSON-RPC error."""

    def __init__(self, code, message="no", status=200, **data):
        self.error, self.status = (
            {"code": code, "message": message, **({"data": data} if data else {})},
            status,
        )


class Turn:
    """One HTTP request to the puppet."""

    def __init__(self, puppet, request, body):
        self.puppet, self.request, self.body = puppet, request, body
        self.message = json.loads(body or "{}")
        self.method = self.message.get("method", "response" if body else request.method)
        self.params = self.message.get("params", {})
        self.headers = request.headers
        self.session = request.headers.get("Mcp-Session-Id")
        self.stream = None
        self.hung_up = False

    async def write(self, data):
        if self.stream is None:
            self.stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await self.stream.prepare(self.request)
        await self.stream.write(data)

    async def send(self, **message):
        await self.write(f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n".encode())

    async def ask(self, method, **params):
        """The whole response message."""
        number = next(self.puppet.ids)
        answer = self.puppet.questions[number] = asyncio.get_running_loop().create_future()
        await self.send(id=number, method=method, params=params)
        return await asyncio.shield(answer)  # it may still come after the call is cancelled


class Puppet(LoopbackServer):
    """`on[method]` takes a Turn and returns a result or a web.Response, or raises Failure."""

    def __init__(
        self, aiohttp_server, era, tools=None, version="2025-11-25", instructions=None, **capabilities
    ):
        super().__init__(aiohttp_server)
        self.era, self.version = era, version
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.tools = [tool("echo")] if tools is None else tools
        self.about = {"capabilities": {"tools": {"listChanged": True}, **capabilities}}
        self.about |= {"instructions": instructions} if instructions else {}
        self.turns, self.sessions, self.listeners = [], set(), []
        self.ids, self.questions = itertools.count(1), {}
        self.on = {
            "tools/list": lambda turn: {"tools": self.tools},
            "tools/call": lambda turn: text(json.dumps(turn.params.get("arguments"))),
        }
        if era == "modern":
            self.on["server/discover"] = lambda turn: {"supportedVersions": [MODERN], **self.about}
            self.on["subscriptions/listen"] = self._listen
        else:
            self.on |= {"initialize": self._initialize, "GET": self._listen, "DELETE": self._delete}
            self.on |= dict.fromkeys(
                ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"), lambda turn: {}
            )

    def application(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        return app

    async def stop(self):
        await super().stop()
        self.sessions.clear()

    def seen(self, method):
        return [turn for turn in self.turns if turn.method == method]

    async def push(self, method, session=None, **params):
        """Send a notification on the standing streams, or on one session's."""
        for turn in self.listeners:
            wanted = turn.params.get("notifications", {})
            if self.era == "legacy" and session in (None, turn.session):
                await turn.send(method=method, params=params)
            elif self.era == "modern" and ("uri" in params) == ("resourceSubscriptions" in wanted):
                await turn.send(method=method, params={**params, "_meta": {SUBSCRIPTION: turn.message["id"]}})

    def _initialize(self, turn):
        self.sessions.add(session := secrets.token_hex(4))
        result = {
            "protocolVersion": self.version,
            "serverInfo": {"name": "puppet", "version": "1"},
            **self.about,
        }
        return web.json_response(
            {"jsonrpc": "2.0", "id": turn.message["id"], "result": result},
            headers={"Mcp-Session-Id": session},
        )

    def _delete(self, turn):
        self.sessions.discard(turn.session)
        return web.Response()

    async def _listen(self, turn):
        self.listeners.append(turn)
        try:
            if self.era == "legacy":
                await turn.write(b": open\n\n")
            else:
                agreed = {
                    "notifications": turn.params["notifications"],
                    "_meta": {SUBSCRIPTION: turn.message["id"]},
                }
                await turn.send(method="notifications/subscriptions/acknowledged", params=agreed)
            await asyncio.Future()
        finally:
            self.listeners.remove(turn)

    async def _handle(self, request):
        self.turns.append(turn := Turn(self, request, await request.read()))
        if turn.session is not None and turn.session not in self.sessions:
            return web.Response(status=404)
        if turn.method == "response" and turn.message["id"] in self.questions:
            self.questions.pop(turn.message["id"]).set_result(turn.message)
        if turn.method == "response" or turn.method.startswith("notifications/"):
            return web.Response(status=202)
        status = 200
        try:
            if turn.method not in self.on:
                raise Failure(-32601, "Method not found")
            result = self.on[turn.method](turn)
            result = await result if inspect.isawaitable(result) else result
            if isinstance(result, web.StreamResponse):
                return result
            outcome = {"result": {"resultType": "complete", **result} if self.era == "modern" else result}
        except Failure as failure:
            outcome, status = {"error": failure.error}, failure.status
        except asyncio.CancelledError:
            turn.hung_up = True
            raise
        if turn.stream is None:
            return web.json_response(
                {"jsonrpc": "2.0", "id": turn.message.get("id"), **outcome}, status=status
            )
        await turn.send(id=turn.message["id"], **outcome)
        return turn.stream
