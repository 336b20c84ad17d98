"""Slack, as its documents describe it: the Web API's methods, errors and scopes from its OpenAPI description,
and the limits of blocks, the interaction payloads, request signing and Socket Mode from docs.slack.dev."""

import asyncio
import hmac
import html
import inspect
import itertools
import json
import secrets
from types import SimpleNamespace
from urllib.parse import urlencode

from aiohttp import WSMsgType, web
from ruamel.yaml import YAML

from tests.servers.loopback import LoopbackServer
from tests.support.processes import ROOT
from tests.support.waiting import PATIENCE, eventually

BOT_TOKEN, APP_TOKEN, SIGNING_SECRET = "xoxb-for-tests", "xapp-for-tests", "signing-secret-for-tests"
TEAM, BOT, CHANNEL, OTHER_CHANNEL = "T0001", "B0001", "C0001", "C0002"
MANIFEST = YAML(typ="safe").load(ROOT / "config" / "slack" / "manifest.yaml")
SCOPES = {
    "chat.postMessage": "chat:write",
    "chat.update": "chat:write",
    "chat.postEphemeral": "chat:write",
    "conversations.info": "channels:read",
    "conversations.history": "channels:history",
    "conversations.open": "im:write",
}
TEXT_LIMITS = {"header": 150, "section": 3000, "context": 3000, "button": 75, "input": 2000, "modal": 24}


class Refused(Exception):
    pass


def texts_in(value, within=None):
    """Each text object, with the type of what holds it."""
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item, within)
    elif isinstance(value, dict):
        if value.get("type") in ("plain_text", "mrkdwn"):
            yield within, value
        else:
            yield from texts_in(list(value.values()), value.get("type"))


def check_blocks(blocks):
    for within, text in texts_in(blocks):
        allowed = ("plain_text", "mrkdwn") if within in ("section", "context") else ("plain_text",)
        own = "verbatim" if text["type"] == "mrkdwn" else "emoji"
        fits = 0 < len(text["text"]) <= TEXT_LIMITS[within] and text.keys() <= {"type", "text", own}
        if text["type"] not in allowed or not fits or len(blocks) > 50:
            raise Refused("invalid_blocks")


class Message(SimpleNamespace):
    @property
    def shown(self):
        return "\n".join(html.unescape(text["text"]) for _, text in texts_in(self.blocks))

    @property
    def buttons(self):
        rows = [block["elements"] for block in self.blocks if block["type"] == "actions"]
        return {button["text"]["text"]: button for row in rows for button in row}


class Slack(LoopbackServer):
    """`before[method]` and `after[method]` may answer for it, the second once it has had its effect."""

    def __init__(self, aiohttp_server, clock, http):
        super().__init__(aiohttp_server)
        self.clock, self.http, self.url = clock, http, f"http://127.0.0.1:{self.port}/api/"
        self.scopes = set(MANIFEST["oauth_config"]["scopes"]["bot"])
        self.channels = {name: {"id": name, "is_member": True} for name in (CHANNEL, OTHER_CHANNEL)}
        self.messages, self.private, self.views, self.calls, self.sockets = [], [], [], [], []
        self.before, self.after, self.request_url = {}, {}, None
        self._tickets, self._triggers, self._acks, self._numbers = set(), set(), {}, itertools.count(1)

    def settings(self, mode="socket", **more):
        hearing = {"app_token": APP_TOKEN} if mode == "socket" else {"signing_secret": SIGNING_SECRET}
        return {"bot_token": BOT_TOKEN, "channel": CHANNEL, "api_url": self.url, **hearing, **more}

    def application(self):
        app = web.Application()
        app.router.add_route("*", "/api/{method}", self._api)
        app.router.add_get("/link", self._socket)
        app.on_shutdown.append(lambda _: self.drop_sockets())
        return app

    def count(self, method):
        return self.calls.count(method)

    async def message_with(self, *words):
        def found():
            return next((each for each in self.messages if all(word in each.shown for word in words)), None)

        return await eventually(found)

    async def told(self, user):
        """The next thing that they alone are told."""
        await eventually(lambda: any(each["user"] == user for each in self.private))
        self.private.remove(first := next(each for each in self.private if each["user"] == user))
        return html.unescape(first["text"])

    def press_of(self, user, message, label, team=TEAM):
        button = message.buttons[label]
        action = {key: button[key] for key in ("type", "action_id", "value")} | {"action_ts": self._ts()}
        return self._interaction("block_actions", user, team) | {
            "container": {"type": "message", "message_ts": message.ts, "channel_id": message.channel},
            "channel": {"id": message.channel, "name": "approvals"},
            "message": {"type": "message", "ts": message.ts, "blocks": message.blocks},
            "actions": [action],
        }

    async def press(self, user, message, label="Approve", **options):
        return await self.send(self.press_of(user, message, label, **options))

    async def submit(self, user, text):
        await eventually(lambda: self.views)
        view = self.views.pop()
        (field,) = (block for block in view["blocks"] if block["type"] == "input")
        values = {
            field["block_id"]: {field["element"]["action_id"]: {"type": "plain_text_input", "value": text}}
        }
        filled = view | {"id": f"V{next(self._numbers)}", "state": {"values": values}}
        return await self.send(self._interaction("view_submission", user, TEAM) | {"view": filled})

    async def command(self, user, line):
        command, _, text = line.partition(" ")
        assert command in [each["command"] for each in MANIFEST["features"]["slash_commands"]]
        typed = {
            "command": command,
            "text": text,
            "team_id": TEAM,
            "user_id": user,
            "user_name": user.lower(),
        }
        answer = await self.send(typed | {"channel_id": CHANNEL, "trigger_id": self._ts()})
        assert answer["response_type"] == "ephemeral"
        return html.unescape(answer["text"])

    async def send(self, payload):
        """Returns what it is acknowledged with."""
        if self.request_url:
            status, text = await self.post(payload)
            assert status == 200, text
            return json.loads(text or "null")
        await eventually(lambda: self.sockets)
        envelope = {"envelope_id": secrets.token_hex(8), "payload": payload, "accepts_response_payload": True}
        ack = self._acks[envelope["envelope_id"]] = asyncio.get_running_loop().create_future()
        kind = "slash_commands" if "command" in payload else "interactive"
        await self.sockets[next(self._numbers) % len(self.sockets)].send_json(envelope | {"type": kind})
        return await asyncio.wait_for(ack, PATIENCE)

    async def post(self, payload, secret=SIGNING_SECRET, age=0, **headers):
        body = urlencode(payload if "command" in payload else {"payload": json.dumps(payload)})
        stamp = str(int(self.clock.now() - age))
        signature = hmac.new(secret.encode(), f"v0:{stamp}:{body}".encode(), "sha256").hexdigest()
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "X-Slack-Request-Timestamp": stamp,
            "X-Slack-Signature": f"v0={signature}",
        } | headers
        async with self.http.post(self.request_url, data=body, headers=headers) as response:
            return response.status, await response.text()

    async def drop_sockets(self):
        for socket in list(self.sockets):
            await socket.close()

    def _ts(self):
        return f"{int(self.clock.now())}.{next(self._numbers):06}"

    def _interaction(self, kind, user, team):
        self._triggers.add(trigger := secrets.token_hex(8))
        return {
            "type": kind,
            "team": {"id": TEAM, "domain": "example"},
            "enterprise": None,
            "user": {"id": user, "username": user.lower(), "team_id": team},
            "trigger_id": trigger,
        }

    async def _socket(self, request):
        if (ticket := request.query["ticket"]) not in self._tickets:
            raise web.HTTPUnauthorized
        self._tickets.remove(ticket)
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "hello", "num_connections": len(self.sockets) + 1})
        self.sockets.append(socket)
        try:
            async for frame in socket:
                if frame.type == WSMsgType.TEXT:
                    self._acks.pop(frame.json()["envelope_id"]).set_result(frame.json().get("payload"))
        finally:
            self.sockets.remove(socket)
        return socket

    async def _api(self, request):
        method, is_json = request.match_info["method"], request.content_type == "application/json"
        given = {**request.query, **(await request.json() if is_json else await request.post())}
        self.calls.append(method)
        if (instead := await self._hook(self.before, method)) is not None:
            return instead
        try:
            token = APP_TOKEN if method == "apps.connections.open" else BOT_TOKEN
            if request.headers.get("Authorization") != f"Bearer {token}":
                raise Refused("invalid_auth")
            if method in SCOPES and SCOPES[method] not in self.scopes:
                raise Refused("missing_scope")
            answer = {"ok": True, **getattr(self, "_" + method.replace(".", "_").lower())(**given)}
        except Refused as refusal:
            answer = {"ok": False, "error": str(refusal)}
        if (instead := await self._hook(self.after, method)) is not None:
            return instead
        return web.json_response(answer, headers={"x-oauth-scopes": ",".join(self.scopes)})

    async def _hook(self, hooks, method):
        answer = hooks[method]() if method in hooks else None
        return await answer if inspect.isawaitable(answer) else answer

    def _auth_test(self):
        return {"team_id": TEAM, "user_id": "U0BOT", "bot_id": BOT}

    def _apps_connections_open(self):
        self._tickets.add(ticket := secrets.token_hex(8))
        return {"url": f"ws://127.0.0.1:{self.port}/link?ticket={ticket}"}

    def _conversations_info(self, channel):
        if channel not in self.channels:
            raise Refused("channel_not_found")
        return {"channel": self.channels[channel]}

    def _conversations_open(self, users):
        return {"channel": {"id": f"D{users}"}}

    def _conversations_history(self, channel, oldest, limit):
        found = [each for each in self.messages if each.channel == channel and float(each.ts) > float(oldest)]
        return {"messages": [{"type": "message", **vars(each)} for each in found[::-1][: int(limit)]]}

    def _chat_postmessage(self, channel, text, blocks, **options):
        if channel.startswith("U"):
            channel = f"D{channel}"
        elif not self._conversations_info(channel)["channel"]["is_member"]:
            raise Refused("not_in_channel")
        check_blocks(blocks)
        posted = Message(
            channel=channel, ts=self._ts(), bot_id=BOT, text=text, blocks=blocks, options=options
        )
        self.messages.append(posted)
        return {"channel": channel, "ts": posted.ts}

    def _chat_update(self, channel, ts, text, blocks, **options):
        check_blocks(blocks)
        for message in self.messages:
            if (message.channel, message.ts) == (channel, ts):
                message.text, message.blocks, message.options = text, blocks, message.options | options
                return {"channel": channel, "ts": ts}
        raise Refused("message_not_found")

    def _chat_postephemeral(self, channel, user, text):
        self.private.append({"channel": channel, "user": user, "text": text})
        return {"message_ts": self._ts()}

    def _views_open(self, trigger_id, view):
        if trigger_id not in self._triggers:
            raise Refused("invalid_trigger_id")
        self._triggers.remove(trigger_id)
        check_blocks([view])
        self.views.append(view)
        return {"view": view}
