"""Finds out what the gateway would know of a call that is only described: who makes it, and of what."""

from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from gateway.base.errors import RequestError
from gateway.base.principal import Principal
from gateway.catalog.target import Target
from gateway.cli.access import GatewayAccess
from gateway.cli.actions.recorded import as_recorded, known_rights, last_event
from gateway.cli.actions.trial import trial_gateway, until_all_known
from gateway.cli.api_client import ApiClient, connect, has_source
from gateway.features.gateway import Gateway
from gateway.policy.plan import Subject
from gateway.protocol.call import GATEWAY, Caller
from gateway.protocol.errors import RpcError
from gateway.settings.model import MemorySettings, Settings
from gateway.store.contract import StoreError
from gateway.upstream.lists.listing import TOOLS
from gateway.upstream.lists.naming import SEPARATOR


class CallFacts:
    def __init__(self, settings: Settings | None, access: GatewayAccess, stack: AsyncExitStack) -> None:
        self.warnings: list[str] = []  # of whatever had to be assumed
        self.shown_by: tuple[Subject, ...] = ()  # for an app's page, its tools
        self._settings = settings
        self._access = access
        self._stack = stack
        self._connected: ApiClient | None = None

    async def principal(self, name: str, *, is_described: bool) -> Principal:
        doubt = (
            f"no token, key or recorded call is {name}'s"
            if self._settings or self._access.key
            else "there is no -c or --key to look it up with"
        )
        try:
            known = await known_rights(name, self._settings, await self._client())
        except (RequestError, StoreError) as error:
            known, doubt = (
                await known_rights(name, self._settings, None),
                f"its keys cannot be looked up ({error})",
            )
        if not known and not is_described:
            self.warnings.append(f"{doubt}, so the caller is taken for a user in no group")
        self.warnings += [f"another credential makes it {worded(other)}" for other in known[1:]]
        return known[0] if known else Principal(name)

    async def subject(self, named: Subject, principal: Principal) -> Subject:
        is_tool, settings = named.category == "tools", self._settings
        if settings is None:
            return (
                await self._as_last_called(named, "there is no -c to find its server in")
                if is_tool
                else named
            )
        wanted = {
            name: each
            for name, each in settings.upstreams.items()
            if named.upstream in (name, each.prefix, "")
        }
        memory = MemorySettings(enabled=settings.memory.enabled)  # without a model to load
        async with trial_gateway(replace(settings, upstreams=wanted, memory=memory)) as gateway:
            await until_all_known(gateway)
            caller = replace(GATEWAY, principal=principal)
            return await (self._tool if is_tool else self._resource)(gateway, caller, named)

    async def _tool(self, gateway: Gateway, caller: Caller, named: Subject) -> Subject:
        """By the name that rules use, or else by the one that clients see."""
        catalog, own = gateway.catalog, named.name.partition(SEPARATOR)[2]
        for builtin in catalog.builtins.all:
            if builtin.name == named.name:
                return builtin.subject
        if upstream := catalog.upstreams.by_name.get(named.upstream):
            if upstream.settings.connect:
                return await self._as_last_called(
                    named, "the server lists its tools only to a connected account"
                )
            if (listing := (await upstream.listing(TOOLS, caller, "known")).listing) is None:
                return await self._as_last_called(named, f"the server {upstream.health.unavailable()}")
            if own in listing.by_name:
                return Target(TOOLS, upstream, own, listing.by_name[own]).subject
        with suppress(RpcError):
            if (target := await catalog.find(TOOLS, caller, named.name)).status == "callable":
                return target.subject
        self.warnings.append("no upstream lists that tool, so the gateway would not get as far as the rules")
        return named

    async def _as_last_called(self, named: Subject, why: str) -> Subject:
        with suppress(RequestError, StoreError):
            client = await self._client()
            if (
                client
                and (event := await last_event(client, tool=named.name))
                and (then := as_recorded(event))
            ):
                self.warnings.append(f"{why}, so its annotations are those of its last call")
                return then[1]
        self.warnings.append(f"{why}, so the tool is taken to have no annotations")
        return named

    async def _resource(self, gateway: Gateway, caller: Caller, named: Subject) -> Subject:
        try:
            target = await gateway.resources.find(caller, named.name)
        except RpcError:
            self.warnings.append("no upstream has that resource")
            return named
        self.shown_by = await gateway.catalog.apps.tools_showing(caller, target)
        return target.subject

    async def _client(self) -> ApiClient | None:
        """Opened only when it is needed, and never on a store that would first have to be created."""
        if self._connected is None and has_source(self._access, self._settings):
            self._connected = await connect(self._stack, self._access)
        return self._connected


def worded(principal: Principal) -> str:
    kind = "a user" if principal.kind == "user" else "a personal agent" if principal.personal else "an agent"
    owner = f" of {principal.owner}" if principal.owner else ""
    roles = f", with the role {' and '.join(principal.roles)}" if principal.roles else ""
    return f"{kind}{owner} in {', '.join(principal.groups) or 'no group'}{roles}"
