"""Which person a Slack account counts as.

A person takes a code from the console to Slack, and then accepts, in the console, the account that has
brought it. The other way round, whoever got an approver to open their link could vote as that approver.
"""

import secrets
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from gateway.audit.log import AuditLog
from gateway.auth.directory import Directory
from gateway.auth.people import PROVIDER, source_of
from gateway.auth.provider_tokens import ProviderTokens
from gateway.auth.revocations import Revocations
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, WrongState
from gateway.base.principal import Principal
from gateway.protocol.fields import encode
from gateway.store.contract import Delete, Put, Store, Write
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table

CODE_SECONDS = 600.0
CONFIRMED_SECONDS = 12 * 3600.0  # how old a provider's word may be, if it cannot be asked again


class SlackUser(Struct, frozen=True):
    id: str
    workspace: str  # or the organization that has it
    name: str = ""

    @property
    def key(self) -> str:
        return f"{self.workspace}:{self.id}"


class Link(Struct, frozen=True):
    user: SlackUser
    signed_in: Principal  # with the credential that the link stands on
    generation: int  # see disabling.Status
    linked_at: datetime


class LinkRequest(Struct, frozen=True):
    person: str
    code: str
    expires_at: datetime
    user: SlackUser | None = None  # who has brought the code


class Links:
    def __init__(
        self,
        directory: Directory,
        revocations: Revocations,
        provider_tokens: ProviderTokens,
        audit: AuditLog,
        page_url: str,
        store: Store,
        clock: Clock,
    ) -> None:
        self.page_url = page_url
        self._people = directory.people
        self._confirmations = directory.confirmations
        self._revocations = revocations
        self._disabling = directory.disabling
        self._provider_tokens = provider_tokens
        self._audit = audit
        self._store = store
        self._links = Table(store, "slack-links", Link)  # by Slack account
        self._requests = Table(store, "slack-link-requests", LinkRequest)  # by person
        self._clock = clock

    async def of(self, person: str) -> Link | None:
        return next(iter((await self._links.newest(f"person:{person}", 1))[0]), None)

    async def request_of(self, person: str) -> LinkRequest | None:
        return (await self._requests.get(person))[0]

    async def user_of(self, person: str) -> str | None:
        """Where to send what is for that person alone."""
        link = await self.of(person)
        return link.user.id if link is not None and await self.rights(link) else None

    async def person_of(self, user: SlackUser, *, ask_provider: bool) -> Principal:
        """With their current groups and roles. Raises Forbidden."""
        link, _ = await self._links.get(user.key)
        if link is None:
            raise Forbidden(f"Your Slack account is not linked to anyone. Link it at {self.page_url}")
        if ask_provider and source_of(link.signed_in) == PROVIDER:
            await self._confirm(link.signed_in.id)
        if (person := await self.rights(link)) is None:
            raise Forbidden(
                f"The sign-in that linked your Slack account no longer holds. See {self.page_url}"
            )
        return person

    async def _confirm(self, person: str) -> None:
        if not await self._provider_tokens.confirm(person):
            raise Forbidden("Your identity provider does not answer. Try again, or decide in the console")
        said = await self._confirmations.of(person)
        if said is None or said.confirmed_at < self._clock.now() - CONFIRMED_SECONDS:
            raise Forbidden(f"Your groups have to be confirmed. Sign in at {self.page_url} and try again")

    async def rights(self, link: Link) -> Principal | None:
        """What the credential that made it now gives. None if that has ended, or they were disabled."""
        was = link.signed_in
        if await self._revocations.current(was, afresh=True) is None:
            return None
        now = (await self._people.credentials(was.id, afresh=True)).by_source.get(source_of(was))
        if now is None or link.generation != self._disabling.generation(was.id):
            return None
        if source_of(was) == PROVIDER and was.credential != "login":  # a token may lack its person's roles
            return replace(now, roles=tuple(role for role in now.roles if role in was.roles))
        return now

    async def begin(self, person: str) -> None:
        request = LinkRequest(person, secrets.token_hex(8), self._clock.moment(CODE_SECONDS))
        await self._store.commit([self._put(request, None)])

    @retry_on_conflict
    async def bring_code(self, code: str, user: SlackUser) -> str:
        """Returns whose it is."""
        is_plain = code.isascii() and code.isalnum() and len(code) < 100
        found = (await self._requests.newest(f"code:{code}", 1))[0] if is_plain else []
        request, version = await self._requests.get(found[0].person) if found else (None, "")
        if request is None or request.code != code or request.user not in (None, user):
            raise Forbidden(f"That code is wrong, used or out of date. Get a new one at {self.page_url}")
        await self._store.commit([self._put(replace(request, user=user), version)])
        return request.person

    @retry_on_conflict
    async def accept(self, person: Principal, account: str) -> None:
        """`account` is the key of the one that they were shown."""
        request, request_version = await self._requests.get(person.id)
        if request is None or request.user is None or request.user.key != account:
            raise WrongState("no_such_request", "That request is out of date. Start again")
        link = Link(request.user, person, self._disabling.generation(person.id), self._clock.moment())
        taken, version = await self._links.get(account)
        own = await self.of(person.id)
        replaced = {each.user.key: each for each in (taken, own) if each is not None}
        await self._store.commit(
            [
                *(write for each in replaced.values() for write in self._removal(each, person.id)),
                Put(self._links.name, account, encode(link), version, None, {f"person:{person.id}": ""}),
                Delete(self._requests.name, person.id, request_version),
                self._audit.record(person.id, "slack.linked", person.id, account=account),
            ]
        )

    @retry_on_conflict
    async def remove(self, person: str) -> None:
        """Their link, and any request for one."""
        writes: list[Write] = [Delete(self._requests.name, person)]
        if (found := await self.of(person)) is not None:
            link, version = await self._links.get(found.user.key)
            writes += self._removal(found, person, version) if link == found else []
        await self._store.commit(writes)

    def _removal(self, link: Link, by: str, version: str | None = None) -> list[Write]:
        record = self._audit.record(by, "slack.unlinked", link.signed_in.id, account=link.user.key)
        return [Delete(self._links.name, link.user.key, version), record]

    def _put(self, request: LinkRequest, version: str | None) -> Put:
        expires, indexes = request.expires_at.timestamp(), {f"code:{request.code}": ""}
        return Put(self._requests.name, request.person, encode(request), version, expires, indexes)
