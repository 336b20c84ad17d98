"""A hosted MCP server that wants each person's own token, and its authorization server on authlib."""

import json
import secrets
from types import SimpleNamespace

from aiohttp import web
from yarl import URL

from tests.servers.identity_provider import IdentityProvider, RefreshToken, Request
from tests.servers.puppet import Puppet, text, tool

NAME = web.RequestKey("account", str)
RESOURCE_METADATA = "/.well-known/oauth-protected-resource/mcp"


class AuthorizationServer(IdentityProvider):
    """Whoever comes to it signs in as `account`. `instead[place]` answers for it, unless it gives None."""

    def __init__(self, aiohttp_server, clock):
        super().__init__(aiohttp_server, clock)
        self.account, self.gives_refresh_tokens, self.withheld_scopes = "nobody", True, set()
        self.tokens, self.revoked, self.registered, self.authorizations = {}, [], [], []
        self.metadata, self.instead, self.iss = {}, {}, self.url

    def save_token(self, token, request):
        grant, asked = request.user, request.payload.data
        name = getattr(grant, "account", self.account)
        scope = " ".join(each for each in grant.get_scope().split() if each not in self.withheld_scopes)
        token |= {
            "access_token": f"access.{secrets.token_hex(12)}",
            "expires_in": self.token_life,
            "scope": scope,
        }
        expires = self.clock.now() + self.token_life
        self.tokens[token["access_token"]] = SimpleNamespace(name=name, scopes=scope.split(), expires=expires)
        if self.gives_refresh_tokens:
            token["refresh_token"] = f"refresh.{secrets.token_hex(12)}"
            self.refresh_tokens[token["refresh_token"]] = RefreshToken(scope=scope, account=name)
        self.issued.append(SimpleNamespace(token=token, asked=asked))

    @property
    def refreshes(self):
        return sum("refresh_token" in each.asked for each in self.issued)

    @property
    def secrets(self):
        return [
            each.token[kind]
            for each in self.issued
            for kind in ("access_token", "refresh_token")
            if kind in each.token
        ]

    async def _handle(self, http):
        place = http.match_info["place"]
        if place in self.instead and (answer := await self.instead[place](http)) is not None:
            return answer
        if place == "revoke":
            self.authenticate_client(
                request := Request(http, await http.post()), ["none", "client_secret_basic"]
            )
            self.revoked.append(token := request.form["token"])
            self.tokens.pop(token, None), self.refresh_tokens.pop(token, None)
            return web.Response()
        if place == "register":
            self.registered.append(await http.json())
        response = await super()._handle(http)
        if place == "authorize":
            self.authorizations.append(dict(http.query))
            if self.iss:
                response.headers["Location"] = str(
                    URL(response.headers["Location"]).update_query(iss=self.iss)
                )
        return response

    def _metadata(self):
        own = {
            "revocation_endpoint": f"{self.url}/revoke",
            "authorization_response_iss_parameter_supported": True,
        }
        return super()._metadata() | own | {"scopes_supported": ["read", "write"]} | self.metadata


class HostedServer(Puppet):
    """Each account has `whoami` and a tool of its own. `needs[tool]` is its scope, if not `read`."""

    def __init__(self, aiohttp_server, era, provider, header="Authorization", **capabilities):
        super().__init__(aiohttp_server, era, **capabilities)
        self.provider, self.header, self.pasted, self.needs, self.turned_away = provider, header, {}, {}, 0
        self.metadata = {
            "resource": self.url,
            "authorization_servers": [provider.url],
            "scopes_supported": ["read"],
        }
        self.metadata_url = f"http://127.0.0.1:{self.port}{RESOURCE_METADATA}"
        self.on["tools/list"] = lambda turn: {
            "tools": [tool("whoami"), tool("edit"), tool(f"of_{turn.request[NAME]}")]
        }
        self.on["tools/call"] = lambda turn: text(turn.request[NAME])

    def names(self, method):
        return [turn.request[NAME] for turn in self.seen(method)]

    def account_of(self, request):
        value = request.headers.get(self.header, "")
        if value in self.pasted:
            return SimpleNamespace(name=self.pasted[value], scopes=["read"])
        found = self.provider.tokens.get(value.removeprefix("Bearer "))
        return found if found and self.provider.clock.now() < found.expires else None

    async def _handle(self, request):
        if request.path.startswith("/.well-known"):
            is_there = self.metadata and request.path == RESOURCE_METADATA
            return web.json_response(self.metadata) if is_there else web.Response(status=404)
        if (account := self.account_of(request)) is None:
            self.turned_away += 1
            challenge = f'Bearer resource_metadata="{self.metadata_url}"' if self.metadata else "Bearer"
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        called = json.loads(await request.read() or "{}").get("params", {}).get("name")
        if (needed := self.needs.get(called, "read")) not in account.scopes:
            challenge = f'Bearer error="insufficient_scope", scope="{needed}"'
            return web.Response(status=403, headers={"WWW-Authenticate": challenge})
        request[NAME] = account.name
        return await super()._handle(request)


def answering(status, **body):
    async def answer(_request):
        return web.json_response(body, status=status)

    return answer
