"""Who may connect and disconnect which account, and the doing of it."""

import asyncio
import secrets

from msgspec.structs import replace

from gateway.audit.log import ITSELF
from gateway.auth.disabling import Disabling
from gateway.auth.identities import Identities
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, InvalidRequest, NotFound, WrongState
from gateway.base.principal import Principal
from gateway.connections.account import ConnectedAccount, Method, Secrets
from gateway.connections.refresh import Refresher, Revocation
from gateway.connections.step_up import succeeding
from gateway.connections.store import AccountStore, of_holder
from gateway.outbound.challenges import usable_scopes
from gateway.policy.current import CurrentPolicy
from gateway.upstream.auth.accounts import EVERYONE
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.registry import UpstreamRegistry


class Connections:
    def __init__(
        self,
        accounts: AccountStore,
        refresher: Refresher,
        upstreams: UpstreamRegistry,
        policy: CurrentPolicy,
        identities: Identities,
        disabling: Disabling,
        clock: Clock,
        background: Background,
    ) -> None:
        self.accounts = accounts
        self.upstreams = upstreams
        self._refresher = refresher
        self._policy = policy
        self._identities = identities
        self._disabling = disabling
        self._clock = clock
        self._background = background
        self._swept: dict[str, int] = {}  # each person's generation

    def offered_to(self, caller: Principal) -> dict[str, ConnectableUpstream]:
        """Those of which policy might leave them something."""
        rulebook = self._policy.rulebook
        return {
            name: upstream
            for name, upstream in self.upstreams.by_name.items()
            if isinstance(upstream, ConnectableUpstream)
            and (caller.is_admin or rulebook.grants_anything(name, caller))
        }

    def upstream(self, caller: Principal, name: str) -> ConnectableUpstream:
        if (upstream := self.offered_to(caller).get(name)) is None:
            raise NotFound("There is no upstream of that name that you can connect")
        return upstream

    async def holder(self, caller: Principal, name: str, principal: str | None) -> str:
        """Whose account the caller means to change, if they may."""
        if caller.kind != "user":
            raise Forbidden("Only a person can connect or disconnect an account")
        upstream = self.upstreams.by_name.get(name)
        if isinstance(upstream, ConnectableUpstream) and upstream.connect.by == "admin" and principal is None:
            if not caller.is_admin:
                raise Forbidden("An admin connects this upstream, for everyone")
            return EVERYONE
        return await self.named(caller, principal)

    async def named(self, caller: Principal, principal: str | None) -> str:
        if principal in (None, caller.id):
            return caller.charged_to
        if not caller.is_admin:
            raise Forbidden("Only an admin can name another principal")
        known, _ = await self._identities.records.get(principal or "")
        if known is None:
            raise NotFound(
                "There is no principal with that id. One with a JWT is known after its first request"
            )
        if known.personal:
            raise InvalidRequest(f"That is a personal agent, which uses the account of '{known.owner}'")
        return known.id

    async def new_account(
        self, caller: Principal, upstream: ConnectableUpstream, holder: str, method: Method
    ) -> tuple[ConnectedAccount, ConnectedAccount | None]:
        """One without tokens, which is not stored yet, and the one that it would replace."""
        if (binding := self.accounts.binding(upstream.settings, method)) is None:
            way = "by signing in, in the console" if method == "token" else "with a pasted token"
            raise InvalidRequest(f"'{upstream.name}' is connected {way}")
        if (holder == EVERYONE) != (upstream.connect.by == "admin"):
            raise InvalidRequest(f"'{upstream.name}' has one account for everyone, so leave out `principal`")
        if self._disabling.of(holder) is not None:
            raise WrongState("disabled", "That person is disabled")
        account = ConnectedAccount(
            id=f"con_{secrets.token_hex(12)}",
            upstream=upstream.name,
            holder=holder,
            generation=self._disabling.generation(holder),
            method=method,
            binding=binding,
            connected_at=self._clock.moment(),
            connected_by=caller.id,
        )
        earlier = await self.accounts.get(upstream.name, holder)
        earlier = earlier if earlier and self.accounts.fits(earlier, upstream.settings) else None
        return succeeding(earlier, account, self._clock.now()), earlier

    async def paste(
        self, caller: Principal, name: str, principal: str | None, token: str
    ) -> ConnectedAccount:
        holder = await self.holder(caller, name, principal)
        upstream = self.upstream(caller, name)
        account, earlier = await self.new_account(caller, upstream, holder, "token")
        if (place := upstream.connect.token) and place.value(token).startswith("Bearer Bearer "):
            token = token.removeprefix("Bearer ")
        account = replace(account, requested=usable_scopes((earlier and earlier.wanted) or ()))
        await self.accounts.add(account := self.accounts.with_secrets(account, Secrets(token)))
        await upstream.try_account(holder)
        return await self.accounts.get(name, holder) or account

    async def disconnect(self, caller: Principal, name: str, principal: str | None) -> Revocation:
        holder = await self.holder(caller, name, principal)
        revocation = await self._remove(name, holder, by=caller.id)
        if (
            revocation is None and principal is None and caller.is_admin
        ):  # it may be from before `by` was changed
            revocation = await self._remove(name, caller.id if holder == EVERYONE else EVERYONE, by=caller.id)
        if revocation is None:
            raise NotFound("There is no such connection")
        return revocation

    async def remove_those_of_the_disabled(self) -> None:
        for person, generation in self._disabling.generations.items():
            if self._swept.get(person) != generation:
                void = [
                    each
                    async for each in self.accounts.records.every(of_holder(person))
                    if each.generation < generation
                ]
                await asyncio.gather(
                    *(
                        self._remove(
                            each.upstream, person, by=ITSELF, only=each.id, reason="its person was disabled"
                        )
                        for each in void
                    )
                )
                self._swept[person] = generation

    async def _remove(
        self, name: str, holder: str, *, by: str, only: str | None = None, **details: object
    ) -> Revocation | None:
        """None if there was none to remove."""
        if (removed := await self.accounts.remove(name, holder, by=by, only=only, **details)) is None:
            return None
        upstream = self.upstreams.by_name.get(name)
        revoking = self._refresher.revoke(removed, upstream.settings if upstream else None)
        return await asyncio.shield(self._background.spawn(revoking))  # even if the caller hangs up
