"""`/v1/upstreams`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import dropwhile
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.api.paging import Listed, PageQuery, bad_cursor, listed
from gateway.api.routes import Route
from gateway.base.errors import not_found
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.catalog.apps import app_tools
from gateway.catalog.lists import Catalog
from gateway.catalog.merging import merge
from gateway.catalog.target import Target
from gateway.catalog.toolsets import tokens_in
from gateway.policy.current import CurrentPolicy
from gateway.protocol.call import GATEWAY, Caller
from gateway.protocol.fields import opened, read
from gateway.protocol.versions import Era
from gateway.store.contract import StoreError
from gateway.upstream.health import State
from gateway.upstream.lists.listing import EMPTY, TOOLS
from gateway.upstream.lists.views import Cached
from gateway.upstream.registry import UpstreamRegistry
from gateway.upstream.server import Upstream


class Withheld(Struct):
    name: str
    reason: str


class UpstreamStatus(Struct):
    id: str
    name: str
    transport: str
    era: Era | Literal["both"] | None
    health: State
    connect: Literal["user", "admin"] | None  # who connects an account. Under `user`, the tools are your own
    last_error: str | None
    last_error_at: datetime | None
    last_output: list[str]  # of a child, up to that error
    tools: list[str]  # as exposed to a client with no capabilities
    policy_names: dict[str, str]  # of those that rules and activity call something else
    tokens: int  # roughly what their definitions cost a model
    pin: Literal["off", "warn", "enforce"]
    withheld: list[Withheld]  # for a fault of their own, or a change
    hidden: list[Withheld]  # by policy or an override, from everyone
    warnings: list[str]
    uncalled: list[str] | None  # those of `tools` that activity has no call of; for admins and auditors


class ToolSummary(Struct):
    name: str  # as exposed
    policy_name: str  # what rules and activity call it
    description: str | None
    read_only: bool
    destructive: bool
    tokens: int
    fixed_arguments: list[str]


class UpstreamDetail(UpstreamStatus):
    details: list[ToolSummary]


async def survey(
    catalog: Catalog, policy: CurrentPolicy, redactor: Redactor, caller: Principal, upstream: Upstream
) -> tuple[UpstreamStatus, list[Target]]:
    """An admin is shown the tools that anyone may use, and why no others. Others see those that they may."""
    upstreams, rulebook = catalog.upstreams, policy.rulebook
    connect, health = upstream.settings.connect, (await upstream.for_caller(GATEWAY)).health
    lister = replace(GATEWAY, principal=caller) if connect and connect.by == "user" else GATEWAY
    is_exempt = caller.is_admin or lister is GATEWAY  # from policy, which otherwise may leave them nothing
    upstream = await (
        upstream.for_caller(lister) if is_exempt else catalog.visibility.reached_by(lister, upstream)
    )
    own, withheld = await _offered(catalog, upstream, lister)
    tools = await upstream.listing(TOOLS, lister, "known")
    eras = upstream.health.offers
    if caller.is_admin:
        hidden = {tool.name: why for tool in own if (why := rulebook.hides_from_all(tool.subject))}
        shown = [tool for tool in own if tool.name not in hidden]
        hidden |= dict.fromkeys((tools.listing or EMPTY).hidden, "an override hides it")
        withheld = {name: why for name, why in withheld.items() if name not in hidden}
    else:
        withheld, hidden, shown = {}, {}, [tool for tool in own if rulebook.plan(tool.subject, caller).usable]
    names = {tool.entry.exposed: tool.subject.name for tool in shown if tool.entry}
    error, error_at = (caller.is_admin and health.last_failure) or (None, 0)
    output = "\n".join(error.output if error else ())  # masked as one text, since a key has several lines
    status = UpstreamStatus(
        id=upstream.name,
        name=upstream.name,
        transport=upstream.dialer.kind,
        era="both" if len(eras) > 1 else next(iter(eras), None),
        health=health.state,
        connect=connect.by if connect else None,
        last_error=redactor.text(error.explanation) if error else None,
        last_error_at=datetime.fromtimestamp(error_at, UTC) if error else None,
        last_output=redactor.text(output, 2 * len(output)).split("\n") if output else [],
        tools=list(names),
        policy_names={exposed: name for exposed, name in names.items() if exposed != name},
        tokens=sum(map(_tokens_of, shown)),
        pin=upstream.settings.pin,
        uncalled=None,
        withheld=[Withheld(name, reason) for name, reason in withheld.items()],
        hidden=[Withheld(name, reason) for name, reason in hidden.items()],
        warnings=list(map(redactor.text, _warnings(upstreams, upstream, tools))) if caller.is_admin else [],
    )
    return status, shown


async def _offered(
    catalog: Catalog, upstream: Upstream, lister: Caller
) -> tuple[list[Target], dict[str, str]]:
    """Its tools that /mcp has, and why it has not the others."""
    every = [upstream if each.name == upstream.name else each for each in catalog.upstreams.by_name.values()]
    rivals = [each for each in every if not upstream.prefix or each.prefix in (upstream.prefix, "")]
    found = await asyncio.gather(
        *(rival.listing(TOOLS, lister if rival is upstream else GATEWAY, "known") for rival in rivals)
    )
    listings = {rival: cached.listing or EMPTY for rival, cached in zip(rivals, found, strict=True)}
    entries, clashes = merge(rivals, list(listings.values()))
    winners = {name: f"'{first}'" for (loser, name), first in clashes.items() if loser == upstream.name}
    own = [entry for owner, entry in entries if owner is upstream and entry.governed]
    winners |= {entry.name: "a built-in tool" for entry in own if catalog.builtins.has(entry.exposed)}
    lost = {
        name: f"{first} has the name, so it is only at /mcp/{upstream.name}"
        for name, first in winners.items()
    }
    tools = [Target(TOOLS, upstream, entry.name, entry) for entry in own if entry.name not in lost]
    return tools, listings.get(upstream, EMPTY).withheld | lost


def _warnings(upstreams: UpstreamRegistry, upstream: Upstream, tools: Cached) -> list[str]:
    """By the lists as last seen."""
    warnings, own = upstream.warnings(), upstream.known_tools()
    if tools.fetched and (tools.fetched.listing is not EMPTY or not upstream.per_principal):
        warnings += upstream.definitions.overrides.warnings(tools.fetched.listing)
    if upstream.settings.connect and upstream.settings.connect.by == "admin" and upstream.account is None:
        warnings.append("Nobody can use it until an admin connects an account, under Connections")
    if not own.pages:
        return warnings
    listings = [(each, each.known_tools()) for each in upstreams.by_name.values()]
    rivals = [
        f"{tool.upstream.name} also has {name}"
        for name, item in own.by_name.items()
        for tool in (app_tools(listings, name) if item.for_apps else ())
        if tool.upstream.name != upstream.name
    ]
    if rivals:
        warnings.append(f"Its app needs this upstream's own endpoint, since {' and '.join(rivals[:10])}")
    return warnings


def upstream_routes(
    catalog: Catalog,
    policy: CurrentPolicy,
    redactor: Redactor,
    called_tools: Callable[[], Awaitable[set[str]]],
) -> list[Route]:
    upstreams = catalog.upstreams

    async def add_uncalled(caller: Principal, statuses: list[UpstreamStatus]) -> None:
        if not caller.oversees:
            return
        with suppress(StoreError):  # health matters most when the store is down
            called = await called_tools()
            for status in statuses:
                status.uncalled = [
                    name for name in status.tools if status.policy_names.get(name, name) not in called
                ]

    async def list_upstreams(caller: Principal, query: PageQuery) -> Listed[UpstreamStatus]:
        """Each upstream's era, health and tools."""
        first = query.position()
        rest = list(
            dropwhile(lambda upstream: first not in (None, upstream.name), upstreams.by_name.values())
        )
        if first and not rest:
            raise bad_cursor()
        items = [
            (await survey(catalog, policy, redactor, caller, upstream))[0] for upstream in rest[: query.limit]
        ]
        await add_uncalled(caller, items)
        return listed(items, rest[query.limit].name if len(rest) > query.limit else None)

    async def get_upstream(caller: Principal, id: str) -> UpstreamDetail:
        """One upstream, with its tools' descriptions."""
        if id not in upstreams.by_name:
            raise not_found("upstream")
        status, tools = await survey(catalog, policy, redactor, caller, upstreams.by_name[id])
        await add_uncalled(caller, [status])
        return UpstreamDetail(**asdict(status), details=list(map(_summary, status.tools, tools)))

    return [Route("GET", "/v1/upstreams", list_upstreams), Route("GET", "/v1/upstreams/{id}", get_upstream)]


def _summary(exposed: str, tool: Target) -> ToolSummary:
    subject, description = tool.subject, read(opened(tool.definition).get("description"), str)
    hints = subject.hints
    return ToolSummary(
        exposed,
        subject.name,
        description,
        hints.read_only,
        hints.destructive,
        _tokens_of(tool),
        list(tool.fixed),
    )


def _tokens_of(tool: Target) -> int:
    return tokens_in(tool.entry.definitions["modern"]) if tool.entry else 0
