"""A route is a typed function, so HTTP, the console, the command line and the OpenAPI description all
work from the same declaration."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, get_origin, get_type_hints

import msgspec

from gateway.base.errors import Forbidden, InvalidRequest
from gateway.base.principal import Principal, Role

ID_PATTERN = "[A-Za-z0-9_-]{1,100}"
ANY_ID = ".+"  # a principal's may hold colons, bars and even slashes
ADMINS: tuple[Role, ...] = ("admin",)
OVERSEERS: tuple[Role, ...] = ("admin", "auditor")


class Route:
    """A route that needs a credential. Its handler takes `caller`, and any of `id` (from the path),
    `query`, `body` and `idempotency_key`. It returns the response's value, or None for 204."""

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[Any]],
        *,
        status: int = 200,
        roles: Sequence[Role] = (),
        id_pattern: str = ID_PATTERN,
    ) -> None:
        self.method = method
        self.path = path
        self.handler = handler
        self.roles = roles  # any one of them will do
        self.id_pattern = id_pattern
        self.types = get_type_hints(handler, include_extras=True)
        self.status = 204 if self.types["return"] is type(None) else status
        fields = get_type_hints(self.types["query"]) if "query" in self.types else {}
        self._lists = {name for name, kind in fields.items() if get_origin(kind) is list}

    def admits(self, caller: Principal) -> bool:
        return not self.roles or not set(self.roles).isdisjoint(caller.roles)

    async def call(
        self,
        caller: Principal,
        record_id: str | None,
        query: Mapping[str, Any],
        body: bytes = b"",
        idempotency_key: str | None = None,
    ) -> Any:
        if not self.admits(caller):
            raise Forbidden(f"This needs the {' or '.join(self.roles)} role")
        given: dict[str, Any] = {"id": record_id, "idempotency_key": idempotency_key}
        try:
            if "query" in self.types:
                stated = self._stated(query)
                msgspec.json.encode(stated)  # refuses text that is not Unicode
                given["query"] = msgspec.convert(stated, self.types["query"], strict=False)
            if "body" in self.types:
                given["body"] = msgspec.json.decode(body or b"{}", type=self.types["body"])
        except (ValueError, RecursionError) as error:
            part = "query" if "query" in self.types else "body"
            raise InvalidRequest(f"The {part} is invalid: {str(error)[:300]}") from None
        return await self.handler(caller, **{name: given[name] for name in given if name in self.types})

    def _stated(self, query: Mapping[str, Any]) -> dict[str, Any]:
        """A list is given as one, by repeating its name, or with commas."""
        stated: dict[str, Any] = {}
        for name, given in query.items():
            for value in given if isinstance(given, list) else [given]:
                if value in (None, ""):
                    continue
                if name in self._lists:
                    stated.setdefault(name, []).extend(value.split(","))
                elif stated.setdefault(name, value) != value:
                    raise ValueError(f"`{name}` takes one value, and has several")
        return stated


class Api:
    """The routes, for callers inside this process."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self.routes = {f"{route.method} {route.path}": route for route in routes}

    async def call(
        self,
        caller: Principal,
        route: str,
        record_id: str | None = None,
        body: Any = None,
        idempotency_key: str | None = None,
        **query: Any,
    ) -> Any:
        """`route` reads like "GET /v1/keys/{id}"."""
        encoded = b"" if body is None else msgspec.json.encode(body)
        return await self.routes[route].call(caller, record_id, query, encoded, idempotency_key)
