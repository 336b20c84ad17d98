"""One request of a signed-in person. A page loads and acts only by calling REST routes as that person."""

from typing import Any

from msgspec import Struct
from yarl import URL

from gateway.api.routes import Api
from gateway.base.principal import Principal

PAGE_SIZE = 50


class Visit(Struct, frozen=True):
    api: Api
    principal: Principal
    id: str | None  # from the path
    stated: dict[str, list[str]]  # the query, without its empty values
    form: dict[str, str]  # kept, if it has to be shown again with an error
    now: float

    @property
    def query(self) -> dict[str, str]:
        return {name: values[0] for name, values in self.stated.items()}

    async def call(self, route: str, record_id: str | None = None, body: Any = None, **query: Any) -> Any:
        return await self.api.call(self.principal, route, record_id, body, **query)

    async def act(self, route: str, body: Any = None) -> Any:
        """On the record that the form names, or else the page's own."""
        return await self.call(route, self.form.get("id", self.id), body)

    async def listed(self, route: str, *filters: str, **fixed: Any) -> Any:
        return await self.call(route, **{"limit": PAGE_SIZE, **self.given(*filters, "cursor"), **fixed})

    def given(self, *names: str) -> dict[str, list[str]]:
        return {name: self.stated[name] for name in names if name in self.stated}

    def may(self, route: str) -> bool:
        return self.api.routes[route].admits(self.principal)

    def link(self, **changes: str | None) -> str:
        """This page's query with some changes, from its first page unless they have a cursor."""
        query = {**self.stated, "cursor": None, **changes}
        return "?" + URL().with_query({name: each for name, each in query.items() if each}).raw_query_string
