"""What `mcp-gateway policy explain` does: find out what the gateway would know of a call, and judge it."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack, suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.events import Event
from gateway.base.errors import RequestError
from gateway.base.escaping import visible
from gateway.base.principal import Principal
from gateway.catalog.target import Target
from gateway.cli.access import DEFAULT_CONFIG, GatewayAccess
from gateway.cli.actions.callers import as_recorded, find_event, known_rights, last_event
from gateway.cli.actions.policy import UNGOVERNED
from gateway.cli.actions.trial import trial_gateway, until_known
from gateway.cli.api_client import Client, connect, has_source
from gateway.cli.failures import one_line_errors
from gateway.cli.output import print_json, print_rows
from gateway.features.gateway import Gateway
from gateway.policy.arguments import Arguments, parse_arguments
from gateway.policy.examples import Explanation, explain_plan, rejudge, subject_of
from gateway.policy.model import Category, Who
from gateway.policy.plan import Subject
from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import GATEWAY, Caller
from gateway.protocol.errors import RpcError
from gateway.protocol.tools import Hints
from gateway.settings.loader import load_settings
from gateway.settings.model import MemorySettings, Settings
from gateway.store.contract import StoreError
from gateway.upstream.lists.listing import TOOLS
from gateway.upstream.lists.naming import SEPARATOR

WAIT_SECONDS = 20.0  # for a server's list


class Described(Struct, frozen=True):
    """A call, as far as the command line says. What it leaves out is looked up."""

    name: str | None
    is_prompt: bool
    args: str | None
    who: dict[str, Any]  # the fields of a principal
    hints: dict[str, bool]
    event: str | None


class _Explainer:
    def __init__(
        self, rulebook: Rulebook, settings: Settings | None, access: GatewayAccess, stack: AsyncExitStack
    ) -> None:
        self._rulebook = rulebook
        self._settings = settings
        self._access = access
        self._stack = stack
        self._connected: Client | None = None
        self.warnings: list[str] = []
        self.event: Event | None = None
        self.page_of: str | None = None  # the tool that makes an app's page readable

    async def _client(self) -> Client | None:
        """Opened only when it is needed, and never on a store that would first have to be created."""
        if self._connected is None and has_source(self._access, self._settings):
            self._connected = await connect(self._stack, self._access)
        return self._connected

    async def recorded(self, call: Described, event_id: str) -> tuple[Principal, Subject, Arguments]:
        event = self.event = await find_event(await connect(self._stack, self._access), event_id)
        if (recorded := as_recorded(event)) is None or event.tool in UNGOVERNED:
            sys.exit(f"error: policy did not judge {visible(event.id)}, whose outcome is {event.outcome}")
        principal, subject = _overridden(recorded[0], call.who), recorded[1]
        subject = subject._replace(hints=_with(subject.hints, call.hints))
        if call.args is not None:
            return principal, subject, _arguments(call.args)
        kept = msgspec.json.decode(event.arguments)
        if rejudge(self._rulebook.fresh_plan(subject, principal), kept) is None:
            sys.exit(
                "error: a rule reads arguments that the event has masked or left out; give them with --args"
            )
        return (
            principal,
            subject,
            _arguments(bytes(event.arguments).decode() if isinstance(kept, dict) else "{}"),
        )

    async def described(self, call: Described, name: str) -> tuple[Principal, Subject, Arguments]:
        is_uri = ":" in name.partition(SEPARATOR)[0]
        category: Category = "prompts" if call.is_prompt else "resources" if is_uri else "tools"
        if name in UNGOVERNED:
            sys.exit(f"error: {name} is outside the rules")
        if category != "resources" and SEPARATOR not in name:
            sys.exit("error: name it as rules do: <upstream>__<original name>")
        arguments, principal = _arguments(call.args or "{}"), await self._principal(call.who)
        subject = subject_of(category, name, Hints())
        if self._settings is not None and category != "prompts" and not call.hints:
            subject = await self._as_listed(self._settings, subject, principal)
        return principal, subject._replace(hints=_with(subject.hints, call.hints)), arguments

    async def _principal(self, who: dict[str, Any]) -> Principal:
        principal = Principal(who.get("id", "someone"))
        if "id" in who and (self._settings or self._access.key):
            try:
                known = await known_rights(principal.id, self._settings, await self._client())
            except (RequestError, StoreError) as error:
                known = await known_rights(principal.id, self._settings, None)
                self.warnings.append(f"its keys and calls cannot be looked up: {error}")
            if not known and len(who) == 1:
                self.warnings.append(f"no token, key or recorded call is {principal.id}'s")
            self.warnings += [f"another credential makes it {_worded(other)}" for other in known[1:]]
            principal = known[0] if known else principal
        return _overridden(principal, who)

    async def _as_listed(self, settings: Settings, subject: Subject, principal: Principal) -> Subject:
        is_tool = subject.category == "tools"
        wanted = {
            name: each for name, each in settings.upstreams.items() if name == subject.upstream or not is_tool
        }
        memory = MemorySettings(enabled=settings.memory.enabled)  # without a model to load
        async with trial_gateway(replace(settings, upstreams=wanted, memory=memory)) as gateway:
            upstreams = gateway.catalog.upstreams.by_name.values()
            await asyncio.gather(*(until_known(upstream, WAIT_SECONDS) for upstream in upstreams))
            caller = replace(GATEWAY, principal=principal)
            return await (self._tool if is_tool else self._resource)(gateway, caller, subject)

    async def _tool(self, gateway: Gateway, caller: Caller, subject: Subject) -> Subject:
        if builtin := next(
            (tool for tool in gateway.catalog.builtins.all if tool.name == subject.name), None
        ):
            return builtin.subject
        upstream, name = (
            gateway.catalog.upstreams.by_name.get(subject.upstream),
            subject.name.partition(SEPARATOR)[2],
        )
        if upstream is None:
            self.warnings.append(f"there is no upstream '{subject.upstream}'")
        elif (listing := (await upstream.listing(TOOLS, caller, "known")).listing) is None:
            self.warnings.append(
                f"the server {upstream.health.unavailable()}, so its annotations may be others"
            )
            with suppress(RequestError, StoreError):
                client = await self._client()
                event = client and await last_event(client, tool=subject.name)
                return recorded[1] if event and (recorded := as_recorded(event)) else subject
        elif name in listing.by_name or upstream.settings.unlisted_tools == "forward":
            return Target(TOOLS, upstream, name, listing.by_name.get(name)).subject
        else:
            self.warnings.append("its server does not list that tool to a client without capabilities")
        return subject

    async def _resource(self, gateway: Gateway, caller: Caller, subject: Subject) -> Subject:
        try:
            target = await gateway.resources.find(caller, subject.name)
        except RpcError:
            self.warnings.append("no upstream has that resource")
            return subject
        tools = await gateway.catalog.apps.tools_showing(caller, target)
        self.page_of = next((t.name for t in tools if self._rulebook.plan(t, caller.principal).usable), None)
        return target.subject


def run_explain(
    rulebook: Rulebook, call: Described, access: GatewayAccess, has_config: bool, as_json: bool
) -> None:
    if (call.name is None) == (call.event is None):
        sys.exit("error: give either a name or --event")

    async def look_up() -> tuple[_Explainer, tuple[Principal, Subject, Arguments]]:
        settings = load_settings(access.config or DEFAULT_CONFIG, os.environ) if has_config else None
        async with AsyncExitStack() as stack:
            explainer = _Explainer(rulebook, settings, access, stack)
            if call.event is not None:
                return explainer, await explainer.recorded(call, call.event)
            return explainer, await explainer.described(call, call.name or "")

    with one_line_errors():
        explainer, (principal, subject, arguments) = asyncio.run(look_up())
    found = explain_plan(rulebook, rulebook.fresh_plan(subject, principal), arguments)
    if explainer.page_of and found.effect == "deny" and found.rule is None:
        found = replace(found, effect="allow", listed=True, reason=f"It is the page of {explainer.page_of}.")
    for warning in explainer.warnings:
        print(visible(f"warning: {warning}"), file=sys.stderr)
    _print(found, principal, subject, explainer.event, as_json)


def _print(
    found: Explanation, principal: Principal, subject: Subject, event: Event | None, as_json: bool
) -> None:
    hints = subject.hints.as_annotations() if subject.category == "tools" else None
    if as_json:
        known = {"principal": msgspec.convert(principal, Who, from_attributes=True), "annotations": hints}
        then = {"recorded": {"outcome": event.outcome, "rule": event.rule}} if event else {}
        print_json(msgspec.to_builtins(found) | msgspec.to_builtins(known) | then)
        return
    by = f"the rule '{found.rule}'" if found.rule else "the default, since no rule matches"
    verdict = f"decided by {by}. {found.reason or ''}".strip()
    if found.unevaluated:
        verdict = f"{found.unevaluated}, so it is decided by {by}."
    print(visible(f"{found.effect}: {verdict}"))
    print(visible(f"The caller is {principal.id}, {_worded(principal)}."))
    if hints is not None:
        kind = (
            "read-only"
            if subject.hints.read_only
            else "destructive"
            if subject.hints.destructive
            else "additive"
        )
        print(visible(f"The tool {subject.name} is {kind}."))
    if event is not None:
        print(visible(f"At the time, its outcome was {event.outcome}, by {event.rule or 'the default'}."))
    print("" if found.listed else "No arguments could change that, so this caller is not shown it.\n")
    rows = msgspec.to_builtins(found.rules)
    print_rows(rows, ("rule", "effect", "outcome", "why"), False, "There are no rules.")


def _worded(principal: Principal) -> str:
    kind = (
        "a user"
        if principal.kind == "user"
        else f"an agent of {principal.owner}"
        if principal.owner
        else "an agent"
    )
    roles = f", with the role {' and '.join(principal.roles)}" if principal.roles else ""
    return f"{kind} in {', '.join(principal.groups) or 'no group'}{roles}"


def _overridden(principal: Principal, who: dict[str, Any]) -> Principal:
    known = msgspec.to_builtins(msgspec.convert(principal, Who, from_attributes=True))
    try:
        return msgspec.convert(
            known | who | ({"kind": "agent"} if "owner" in who else {}), Who
        ).as_principal()
    except ValueError as error:
        sys.exit(f"error: {visible(str(error))}")


def _with(hints: Hints, given: dict[str, bool]) -> Hints:
    return Hints.of(**msgspec.structs.asdict(hints) | given)


def _arguments(text: str) -> Arguments:
    try:
        return parse_arguments(text.encode(errors="replace"))
    except (ValueError, RpcError) as error:
        sys.exit(f"error: --args must be a JSON object: {visible(str(error))}")
