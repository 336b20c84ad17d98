"""An MCP client that hides nothing: tests see statuses, headers and each message as it comes."""

import asyncio
import itertools
import json

from tests.support.waiting import PATIENCE

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
ERAS = ("modern", "legacy")
META = "io.modelcontextprotocol/"
TASKS = {"extensions": {f"{META}tasks": {}}}
ASKABLE = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}
IDS = itertools.count(1)


def text_of(result):
    return result["content"][0]["text"]


def value_of(result):
    return json.loads(text_of(result))


def outcome_of(result):
    assert result["isError"] is True and "structuredContent" not in result
    return result["_meta"]["mcp-gateway/outcome"]["code"]


def receipt_of(result):
    assert outcome_of(result) == "pending_approval", result
    return result["_meta"]["mcp-gateway/outcome"]["decision_id"]


class Answer:
    """An HTTP response, read one message at a time."""

    def __init__(self, response):
        self.response, self.status, self.headers = response, response.status, response.headers
        self.is_stream = response.content_type == "text/event-stream"

    async def line(self):
        async with asyncio.timeout(PATIENCE):
            return await self.response.content.readline()

    async def next(self):
        """None at the end."""
        if not self.is_stream:
            return json.loads(await self.response.content.read() or "null")
        async with asyncio.timeout(PATIENCE):  # keep-alives do not count
            while line := await self.line():
                if line.startswith(b"data: "):
                    return json.loads(line[6:])
        return None

    async def next_update(self):
        """The URI of the next resource that is said to have changed."""
        while (message := await self.next())["method"] != "notifications/resources/updated":
            pass
        return message["params"]["uri"]

    async def rest(self):
        messages = []
        while (message := await self.next()) is not None:
            messages.append(message)
        return messages

    async def last(self):
        return (await self.rest())[-1]

    async def error(self):
        return self.status, (await self.last())["error"]["code"]

    def close(self):
        self.response.close()


class Wire:
    def __init__(self, http, url, era, token, capabilities=None, version=None):
        self.http, self.url, self.era, self.token = http, url, era, token
        self.capabilities = capabilities or {}
        self.version = version or (MODERN if era == "modern" else LEGACY)
        self.session = None

    def headers(self, extra=None):
        headers = {
            "Authorization": self.token and f"Bearer {self.token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": self.version,
            "Mcp-Session-Id": self.session,
        } | (extra or {})
        return {name: value for name, value in headers.items() if value is not None}

    async def http_request(self, method, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        omit = ("Accept", "Content-Type")
        return Answer(
            await self.http.request(
                method, self.url, data=data, headers=self.headers(headers), skip_auto_headers=omit
            )
        )

    async def post(self, body, headers=None):
        return await self.http_request("POST", body, headers)

    def message(self, method, params=None):
        params = dict(params or {})
        if self.era == "modern":
            envelope = {
                f"{META}protocolVersion": self.version,
                f"{META}clientCapabilities": self.capabilities,
            }
            params["_meta"] = envelope | params.get("_meta", {})
        return {"jsonrpc": "2.0", "id": next(IDS), "method": method, "params": params}

    async def send(self, method, params=None, headers=None):
        message = self.message(method, params)
        if self.era == "modern":
            name = next(
                (message["params"][key] for key in ("name", "uri", "taskId") if key in message["params"]),
                None,
            )
            headers = {"Mcp-Method": method, "Mcp-Name": name if isinstance(name, str) else None} | (
                headers or {}
            )
        answer = await self.post(message, headers)
        answer.id = message["id"]
        return answer

    async def notify(self, method, **params):
        return await self.post({"jsonrpc": "2.0", "method": method, "params": params})

    async def respond(self, request, **outcome):
        assert (await self.post({"jsonrpc": "2.0", "id": request["id"], **outcome})).status == 202

    async def result(self, method, **params):
        message = await (await self.send(method, params)).last()
        assert "result" in message, message
        return message["result"]

    async def error(self, method, **params):
        message = await (await self.send(method, params)).last()
        assert "error" in message, message
        return message["error"]

    async def call(self, tool, /, **arguments):
        return await self.result("tools/call", name=tool, arguments=arguments)

    async def tool_names(self):
        return [tool["name"] for tool in (await self.result("tools/list"))["tools"]]

    async def collect(self, decision_id):
        return await self.call("action__wait", decision_id=decision_id)

    async def connect(self):
        if self.era == "legacy":
            about = {"name": "wire", "version": "1"}
            hello = {"protocolVersion": self.version, "capabilities": self.capabilities, "clientInfo": about}
            answer = await self.send("initialize", hello, {"MCP-Protocol-Version": None})
            self.session, self.welcome = answer.headers["Mcp-Session-Id"], (await answer.last())["result"]
            await self.notify("notifications/initialized")
        return self

    async def describe(self):
        return self.welcome if self.era == "legacy" else await self.result("server/discover")

    async def listen(self, *uris):
        """A stream of list changes and of updates to these resources, in this era's way."""
        if self.era == "legacy":
            for uri in uris:
                await self.result("resources/subscribe", uri=uri)
            return await self.http_request("GET")
        wanted = {"toolsListChanged": True, "resourceSubscriptions": list(uris)}
        stream = await self.send("subscriptions/listen", {"notifications": wanted})
        stream.agreed = (await stream.next())["params"]["notifications"]
        return stream

    async def converse(self, method, params, answer):
        """The final message of a request whose questions are answered by `answer(question)`."""
        if self.era == "legacy":
            stream = await self.send(method, params)
            while "method" in (message := await stream.next()):
                if "id" in message:
                    await self.respond(message, result=answer(message))
            return message
        retry = {}
        while True:
            message = await (await self.send(method, params | retry)).last()
            if (result := message.get("result", {})).get("resultType") != "input_required":
                return message
            retry = {"inputResponses": {key: answer(q) for key, q in result.get("inputRequests", {}).items()}}
            retry |= {"requestState": result["requestState"]} if "requestState" in result else {}
