"""Legacy HTTP servers, each with one small fault. All share a port, and the path picks one.

A quirk takes a Visit, and returns its own response, or None for the correct one.
"""

import asyncio
import gzip
import json
import secrets
from collections import Counter, defaultdict

from aiohttp import web

from tests.servers.loopback import LoopbackServer
from tests.servers.quirks import IN_MESSAGES, PYTHON, TYPESCRIPT, correct_response, encoded, written

ON_HTTP, ON_SSE = {}, {}
JSON, EVENTS = "application/json", "text/event-stream"
ENDINGS = {"escapes_in_url": "/arn%3Acloud%3Aeu%2Fdemo?sig=a%2Fb%3D&q=%7E+x"}


def quirk(family, client):
    def register(change):
        family[change.__name__] = client, change
        return change

    return register


class Visit:
    def __init__(self, server, request, body):
        self.server, self.request, self.name = server, request, request.match_info["name"]
        self.message = json.loads(body or "{}")
        self.method = self.message.get("method", "response" if body else request.method)
        self.is_request = "id" in self.message and "method" in self.message
        self.session = request.headers.get("Mcp-Session-Id") or request.query.get("session")
        self.headers = {}
        if self.method == "initialize" and self.session is None:
            self.session = self.headers["Mcp-Session-Id"] = secrets.token_hex(4)

    def run(self, change=lambda request, response: None):
        """Carries the request out, and gives its response."""
        self.server.runs[self.name] += self.method == "tools/call"
        return written(change, self.message)

    def reply(self, body, kind=JSON, status=200, **headers):
        return web.Response(body=body, status=status, headers={"Content-Type": kind} | self.headers | headers)

    def events(self, before=b"", after=b"\n\n", kind=EVENTS):
        return self.reply(b"%bdata: %b%b" % (before, self.run(), after), kind) if self.is_request else None

    async def stream(self, first=b": open\n\n"):
        """Stays open, for whatever is put on the session's queue."""
        await (stream := web.StreamResponse(headers={"Content-Type": EVENTS} | self.headers)).prepare(
            self.request
        )
        await stream.write(first)
        while True:
            await stream.write(b"data: %b\n\n" % await self.server.queues[self.session].get())

    def answer_on_stream(self):
        if self.is_request:
            self.server.queues[self.session].put_nowait(self.run())
        return web.Response(status=202, text="Accepted")

    def open_sse(self, endpoint="{path}/messages?session={session}"):
        self.session = secrets.token_hex(4)
        path = endpoint.format(path=f"/{self.name}", session=self.session)
        return self.stream(b"event: endpoint\ndata: %b\n\n" % path.encode())


class QuirkyServers(LoopbackServer):
    def application(self):
        self.runs, self.seen, self.queues, self.state = Counter(), Counter(), defaultdict(asyncio.Queue), {}
        app = web.Application()
        app.router.add_route("*", "/{name}{rest:.*}", self._handle)
        return app

    def url(self, name):
        return f"http://127.0.0.1:{self.port}/{name}{ENDINGS.get(name, '/mcp')}"

    async def _handle(self, request):
        visit = Visit(self, request, await request.read())
        self.seen[visit.method] += 1
        if visit.name in IN_MESSAGES and visit.is_request:
            return visit.reply(visit.run(IN_MESSAGES[visit.name][1]))
        if visit.name not in IN_MESSAGES | ON_HTTP | ON_SSE:
            return web.Response(status=404)
        own = (ON_HTTP | ON_SSE)[visit.name][1](visit) if visit.name not in IN_MESSAGES else None
        if own is None and visit.name in ON_SSE:
            if "messages" in request.path:
                return visit.answer_on_stream()
            own = visit.open_sse() if visit.method == "GET" else web.Response(status=405)
        if own is not None:
            return await own if asyncio.iscoroutine(own) else own
        if visit.is_request:
            return visit.reply(visit.run())
        return web.Response(status=202 if request.method == "POST" else 405)


def redirect(status, location):
    return web.Response(status=status, headers={"Location": location})


@quirk(ON_HTTP, PYTHON)
def pinned_by_cookie(visit):
    """Each session is on a replica of its own."""
    if visit.method == "initialize":
        visit.headers["Set-Cookie"] = f"AWSALB={visit.session}/+=; Path=/; HttpOnly"
    elif visit.session and visit.request.headers.get("Cookie") != f"AWSALB={visit.session}/+=":
        return web.Response(status=404)
    return None


@quirk(ON_HTTP, TYPESCRIPT)
def escapes_in_url(visit):
    return None if visit.request.raw_path.endswith(ENDINGS[visit.name]) else web.Response(status=403)


@quirk(ON_HTTP, TYPESCRIPT)
def inside_an_array(visit):
    log = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "hello"}}
    return visit.reply(b"[%b, %b]" % (encoded(log), visit.run())) if visit.is_request else None


@quirk(ON_HTTP, TYPESCRIPT)
def byte_order_mark(visit):
    return visit.reply(b"\xef\xbb\xbf" + visit.run()) if visit.is_request else None


@quirk(ON_HTTP, TYPESCRIPT)
def status_201(visit):
    return visit.reply(visit.run(), status=201) if visit.is_request else None


@quirk(ON_HTTP, TYPESCRIPT)
def compressed_unasked(visit):
    return (
        visit.reply(gzip.compress(visit.run()), **{"Content-Encoding": "gzip"}) if visit.is_request else None
    )


@quirk(ON_HTTP, PYTHON)
def long_header(visit):
    visit.headers["Content-Security-Policy"] = "connect-src" + " https://example.com" * 700


@quirk(ON_HTTP, TYPESCRIPT)
def media_type_in_capitals(visit):
    return visit.events(kind="Text/Event-Stream; Charset=UTF-8")


@quirk(ON_HTTP, TYPESCRIPT)
def other_data_in_stream(visit):
    return visit.events(b'data: connected\n\ndata: {"type": "ping"}\n\nevent: ping\ndata: {\n\ndata: []\n\n')


@quirk(ON_HTTP, TYPESCRIPT)
def python_dict_in_stream(visit):
    return visit.events(b"data: %r\n\n" % visit.message)


@quirk(ON_HTTP, TYPESCRIPT)
def status_400_for_an_empty_cursor(visit):
    if visit.method != "tools/list":
        return None
    if visit.message.get("params", {}).get("cursor") == "":
        return web.json_response({"detail": "invalid cursor"}, status=400)
    return visit.reply(visit.run(lambda request, response: response["result"].update(nextCursor="")))


@quirk(ON_HTTP, TYPESCRIPT)
def cookie_that_cannot_be_sent_back(visit):
    visit.headers["Set-Cookie"] = "name=a\xa0b"


@quirk(ON_HTTP, TYPESCRIPT)
def garbled_notification(visit):
    return visit.events(b'data: {"jsonrpc": "2.0", "method": "notifications/message", "params": {oops}}\n\n')


@quirk(ON_HTTP, TYPESCRIPT)
def done_after_the_answer(visit):
    return visit.events(after=b"\r\n\r\ndata: [DONE]\r\n\r\n")


@quirk(ON_HTTP, PYTHON)
def always_the_same_id(visit):
    def change(request, response):
        response["id"] = 1

    return visit.reply(b"data: %b\n\n" % visit.run(change), EVENTS) if visit.is_request else None


@quirk(ON_HTTP, TYPESCRIPT)
def empty_stream_for_ping(visit):
    return visit.reply(b"", EVENTS) if visit.method == "ping" else None


@quirk(ON_HTTP, TYPESCRIPT)
def status_404_for_an_unknown_method(visit):
    is_unknown = visit.is_request and (visit.method == "ping" or "error" in correct_response(visit.message))
    return web.Response(status=404) if is_unknown else None


@quirk(ON_HTTP, PYTHON)
def refuses_notifications(visit):
    return web.Response(status=400) if visit.method.startswith("notifications/") else None


@quirk(ON_HTTP, PYTHON)
def fails_on_notifications(visit):
    return web.Response(status=500) if visit.method.startswith("notifications/") else None


@quirk(ON_HTTP, TYPESCRIPT)
def answers_notifications(visit):
    return visit.reply(b'{"jsonrpc": "2.0", "result": {}}') if visit.method.startswith("notif") else None


@quirk(ON_HTTP, TYPESCRIPT)
def web_page_for_get(visit):
    return visit.reply(b"<html>", "text/html") if visit.method == "GET" else None


@quirk(ON_HTTP, TYPESCRIPT)
def forbids_get(visit):
    return web.Response(status=403) if visit.method == "GET" else None


@quirk(ON_HTTP, TYPESCRIPT)
def redirects_get_to_its_docs(visit):
    return redirect(302, "/docs") if visit.method == "GET" else None


@quirk(ON_HTTP, TYPESCRIPT)
def answers_on_the_get_stream(visit):
    if visit.method == "GET":
        return visit.stream()
    return visit.answer_on_stream() if visit.session and visit.method != "initialize" else None


@quirk(ON_HTTP, TYPESCRIPT)
def renames_its_session(visit):
    if visit.method == "tools/list":
        visit.headers["Mcp-Session-Id"] = visit.server.state[visit.session] = visit.session + "+"
        return None
    return (
        web.Response(status=404)
        if visit.method == "tools/call" and visit.session in visit.server.state
        else None
    )


@quirk(ON_HTTP, TYPESCRIPT)
def redirects_twice(visit):
    path = visit.request.path
    return None if path.endswith("/v2/") else redirect(307, path + ("/" if path.endswith("v2") else "/v2"))


@quirk(ON_SSE, TYPESCRIPT)
def plain_sse(visit):
    return None


@quirk(ON_SSE, PYTHON)
def sse_pinned_by_cookie(visit):
    if visit.method == "GET":
        visit.headers["Set-Cookie"] = "route=a; Path=/"
    return web.Response(status=404) if visit.session and "route" not in visit.request.cookies else None


@quirk(ON_SSE, TYPESCRIPT)
def sse_moved(visit):
    return redirect(301, visit.request.path + "/") if visit.request.path.endswith("mcp") else None


@quirk(ON_SSE, TYPESCRIPT)
def sse_relative_endpoint(visit):
    return visit.open_sse("messages?session={session}") if visit.method == "GET" else None


@quirk(ON_SSE, TYPESCRIPT)
def sse_escapes_in_endpoint(visit):
    if visit.method == "GET":
        return visit.open_sse("{path}/messages?session={session}&sig=a%2Fb")
    is_rewritten = "messages" in visit.request.path and not visit.request.raw_path.endswith("a%2Fb")
    return web.Response(status=403) if is_rewritten else None


@quirk(ON_SSE, TYPESCRIPT)
def sse_on_any_method(visit):
    return None if "messages" in visit.request.path else visit.open_sse()


@quirk(ON_SSE, TYPESCRIPT)
def sse_redirects_posts(visit):
    if visit.request.path.endswith("messages"):
        return redirect(307, f"{visit.request.path}/?{visit.request.query_string}")
    return None
