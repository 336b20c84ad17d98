"""How a command reaches the REST API: over HTTP, or with no gateway running, on the store itself."""

import asyncio
import getpass
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from gateway.api.routes import Api
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.cli.access import DEFAULT_CONFIG, DEFAULT_URL, GatewayAccess
from gateway.cli.failures import one_line_errors
from gateway.cli.oauth_client import WAIT_SECONDS, access_token, login_ended, unreachable, unreadable
from gateway.cli.saved_logins import saved_logins
from gateway.cluster.upgrade import upgrade_store
from gateway.http.errors import HttpError
from gateway.settings.loader import load_server, load_settings
from gateway.settings.model import Settings
from gateway.store.contract import StoreError
from gateway.store.engines import open_store, sqlite_path
from gateway.telemetry.logs import logging_to_stderr

T = TypeVar("T")


class ApiClient:
    """Routes read like "GET /v1/keys/{id}". Answers are plain JSON values."""

    def __init__(self, send: Callable[[str, str | None, Any, dict[str, Any]], Awaitable[Any]]) -> None:
        self._send = send

    async def call(self, route: str, record_id: str | None = None, body: Any = None, **query: Any) -> Any:
        return await self._send(route, record_id, body, {k: v for k, v in query.items() if v is not None})

    async def items(self, route: str, **query: Any) -> AsyncIterator[Any]:
        cursor = None
        while True:
            page = await self.call(route, **{"limit": 500, **query}, cursor=cursor)
            for item in page["items"]:
                yield item
            if (cursor := page["next_cursor"]) is None:
                return

    async def first(self, limit: int, route: str, **query: Any) -> list[Any]:
        found = []
        async for item in self.items(route, limit=min(limit, 500), **query):
            found.append(item)
            if len(found) == limit:
                break
        return found


def run(access: GatewayAccess, work: Callable[[ApiClient], Awaitable[T]]) -> T:
    async def main() -> T:
        async with AsyncExitStack() as stack:
            return await work(await connect(stack, access))

    with one_line_errors():
        return asyncio.run(main())


async def connect(stack: AsyncExitStack, access: GatewayAccess) -> ApiClient:
    return await (_on_store if _uses_store(access) else _over_http)(stack, access)


def has_source(access: GatewayAccess, settings: Settings | None) -> bool:
    """Whether there is a gateway to ask, or a store that exists already."""
    if not _uses_store(access):
        return access.key is not None or base_url(access) in saved_logins()
    return settings is not None and ((path := sqlite_path(settings.store)) is None or path.exists())


def base_url(access: GatewayAccess) -> str:
    """A key is never sent to the gateway of a saved login unless that is named."""
    if access.url or access.config:
        base = access.url or load_server(access.config or DEFAULT_CONFIG, os.environ).base_url
        return base.rstrip("/").removesuffix("/mcp").removesuffix("/console")
    return DEFAULT_URL if access.key else next(reversed(saved_logins()), DEFAULT_URL)


def _uses_store(access: GatewayAccess) -> bool:
    """A command that can work on the store does so if it names a configuration file, or has no credential."""
    return access.on_store and bool(access.config or not (access.url or access.key or saved_logins()))


async def _on_store(stack: AsyncExitStack, access: GatewayAccess) -> ApiClient:
    from gateway.features.offline import store_routes

    settings, clock, background = (
        load_settings(access.config or DEFAULT_CONFIG, os.environ),
        Clock(),
        Background(),
    )
    if (path := sqlite_path(settings.store)) and not path.exists() and access.config is None:
        raise StoreError(f"{path} does not exist; name the gateway's configuration file with -c")
    print(f"Working directly on the store {path or 'that the configuration names'}", file=sys.stderr)
    stack.enter_context(logging_to_stderr(Redactor(settings.secrets()), debug=False))
    store = await open_store(settings.store, clock)
    stack.push_async_callback(store.close)
    await upgrade_store(store)
    stack.push_async_callback(background.close)
    api = Api(store_routes(settings, store, clock, background))
    operator = Principal(f"cli:{getpass.getuser()}", roles=("admin",))

    async def send(route: str, record_id: str | None, body: Any, query: dict[str, Any]) -> Any:
        return _decode(msgspec.json.encode(await api.call(operator, route, record_id, body, **query)))

    return ApiClient(send)


async def _over_http(stack: AsyncExitStack, access: GatewayAccess) -> ApiClient:
    base, key = base_url(access), (access.key or "").strip()
    if not key.isprintable() or not (key or base in saved_logins()):
        sys.exit(
            "error: this needs a key or token: run `mcp-gateway login`, set MCP_GATEWAY_KEY, or pass --key"
        )
    headers = {"Content-Type": "application/json"}
    session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(WAIT_SECONDS))
    await stack.enter_async_context(session)

    async def send(route: str, record_id: str | None, body: Any, query: dict[str, Any]) -> Any:
        method, path = route.format(id=quote(record_id or "", safe="")).split()
        data = None if body is None else msgspec.json.encode(body)
        bearer = {"Authorization": f"Bearer {key or await access_token(base)}"}
        try:
            async with session.request(
                method, base + path, params=query, data=data, headers=bearer, allow_redirects=False
            ) as response:
                answer = _decode(await response.read() or b"null")
            if response.status < 300:
                return answer
            if response.status == 401 and not key:
                raise login_ended(base)
            whose = f" at {base}. It came from MCP_GATEWAY_KEY or --key" * (response.status == 401)
            raise HttpError(response.status, answer["error"]["code"], answer["error"]["message"] + whose)
        except (aiohttp.ClientError, OSError) as error:
            raise unreachable(base, error) from None
        except (ValueError, KeyError, TypeError):
            raise unreadable(base) from None

    return ApiClient(send)


def _decode(document: bytes) -> Any:
    """Numbers that Python would round or refuse stay as they were written: an approver must see those."""
    return json.loads(
        document,
        parse_float=msgspec.Raw,
        parse_int=lambda text: int(text) if len(text) < 19 else msgspec.Raw(text),
    )
