"""What a principal can do with memory, and to whose entries."""

import secrets
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, InvalidRequest, RequestError, WrongState, not_found
from gateway.base.principal import Principal
from gateway.memory.entries import SHARED, Memory, MemoryStore, Scope, Stored, private_space, text_index
from gateway.memory.index import MemoryIndex
from gateway.protocol.errors import quoted
from gateway.settings.model import MemorySettings
from gateway.store.contract import ABSENT, Write
from gateway.store.retry import retry_on_conflict

MAX_CHARACTERS = 32_000
MAX_TAGS = MAX_LINKS = 32


def owner_of(caller: Principal) -> str:
    """An agent shares its user's memory."""
    return caller.owner or caller.id


def spaces_of(caller: Principal, scope: Scope | None) -> list[str]:
    spaces = {"private": private_space(owner_of(caller)), "shared": SHARED}
    return [space for name, space in spaces.items() if scope in (None, name)]


def check_text(text: str) -> None:
    if not text.strip():
        raise InvalidRequest("The memory is empty")
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequest(
            f"The memory has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; split it"
        )


class Memories:
    def __init__(
        self, settings: MemorySettings, entries: MemoryStore, search: MemoryIndex, clock: Clock
    ) -> None:
        self.entries = entries
        self._settings = settings
        self._search = search
        self._clock = clock

    async def get(self, caller: Principal, memory_id: str, *, as_admin: bool = False) -> Memory:
        """Another user's private entry looks like none at all."""
        stored, _ = await self.entries.records.get(memory_id)
        if stored is None or not (as_admin or stored.entry.space in spaces_of(caller, None)):
            raise not_found("memory")
        return stored.entry

    async def search(
        self, caller: Principal, query: str, scope: Scope | None, limit: int
    ) -> list[tuple[Memory, float]]:
        return await self._search.ranked(spaces_of(caller, scope), query, limit)

    async def remember(
        self,
        caller: Principal,
        text: str,
        scope: Scope,
        tags: Sequence[str],
        links: Sequence[str],
        labels: tuple[str, ...] = (),
    ) -> Memory:
        """The same text again gives the same entry, with any new tags and links added."""
        check_text(text)
        self._require_writer(caller, scope)
        await self._check_links(caller, scope, links)
        owner, now = owner_of(caller), self._clock.moment()
        new = Memory(
            new_id(), text, scope, _joined(tags), _joined(links), owner, caller.id, 1, now, now, labels
        )
        (stored,) = await self._search.embedded([new])
        if (twin := await self._add(stored)) is None:
            return new
        return await self.update(
            caller,
            twin.id,
            None,
            lambda old: replace(old, tags=_joined(old.tags, tags), links=_joined(old.links, links)),
            labels,
        )

    @retry_on_conflict
    async def update(
        self,
        caller: Principal,
        memory_id: str,
        version: int | None,
        change: Callable[[Memory], Memory],
        labels: tuple[str, ...] = (),
    ) -> Memory:
        owner = (await self.get(caller, memory_id)).owner
        async with self.entries.turn(owner) as turn:
            stored, record_version = await self.entries.records.get(memory_id)
            if stored is None:
                raise not_found("memory")
            old, new = stored.entry, change(stored.entry)
            new = replace(new, tags=_joined(new.tags), links=_joined(new.links))
            self._require_may_change(caller, old)
            if version not in (None, old.version):
                message = f"The memory is now at version {old.version}; read it again, and then update it"
                raise WrongState("stale_version", message)
            if new == old:
                return old
            await self._check_change(caller, old, new)
            new = replace(new, author=caller.id, version=old.version + 1, updated_at=self._clock.moment())
            new = replace(
                new, labels=_joined(old.labels, labels)
            )  # what is left of the old text keeps its own
            (stored,) = await self._search.embedded([new])
            await self.entries.commit(
                [turn, self.entries.put(stored, record_version), self.entries.noting(new)]
            )
            return new

    async def delete(self, caller: Principal, memory_id: str, *, as_admin: bool = False) -> None:
        entry = await self.get(caller, memory_id, as_admin=as_admin)
        if caller.id != entry.owner:  # who can always take back what is theirs
            self._require_may_change(caller, entry)
        await self.entries.delete(entry)

    @retry_on_conflict
    async def restore(self, owner: str, given: Sequence[Memory]) -> int:
        """Add one owner's entries as they are. Returns how many were new, by id and by text."""
        async with self.entries.turn(owner) as turn:
            unique = {text_index(owner, entry.scope, entry.memory): entry for entry in reversed(given)}
            fresh = {
                entry.id: entry
                for entry in unique.values()
                if (await self.entries.records.get(entry.id))[0] is None
                and not await self._duplicate_of(entry)
            }
            await self._require_room(owner, len(fresh))
            writes: list[Write] = [turn]
            for stored in await self._search.embedded(list(fresh.values())):
                writes += [self.entries.put(stored, ABSENT), self.entries.noting(stored.entry)]
            await self.entries.commit(writes)
            return len(fresh)

    @retry_on_conflict
    async def _add(self, stored: Stored) -> Memory | None:
        """Adds it, unless an entry has the same text. That one is then returned."""
        new = stored.entry
        async with self.entries.turn(new.owner) as turn:
            if twin := await self._duplicate_of(new):
                return twin
            await self._require_room(new.owner, 1)
            await self.entries.commit([turn, self.entries.put(stored, ABSENT), self.entries.noting(new)])
        return None

    async def _duplicate_of(self, entry: Memory) -> Memory | None:
        found, _ = await self.entries.records.newest(text_index(entry.owner, entry.scope, entry.memory), 1)
        return found[0].entry if found else None

    async def _check_change(self, caller: Principal, old: Memory, new: Memory) -> None:
        check_text(new.memory)
        if len(new.tags) > MAX_TAGS or len(new.links) > MAX_LINKS:
            raise InvalidRequest(f"A memory takes {MAX_TAGS} tags and {MAX_LINKS} links")
        await self._check_links(caller, new.scope, [link for link in new.links if link not in old.links])
        if (twin := await self._duplicate_of(new)) and twin.id != new.id:
            raise WrongState("duplicate", f"The memory {twin.id} says that already; delete this one instead")

    async def _check_links(self, caller: Principal, scope: Scope, links: Sequence[str]) -> None:
        for link in links:
            try:
                target = await self.get(caller, link)
            except RequestError:
                raise InvalidRequest(f"The link {quoted(link)} is not the id of a memory") from None
            if scope == "shared" and target.scope == "private":
                raise InvalidRequest(f"A shared memory cannot link to a private one, such as {link}")

    async def _require_room(self, owner: str, more: int) -> None:
        if more and await self.entries.records.count(f"owner:{owner}") + more > self._settings.max_entries:
            message = (
                f"An owner can have {self._settings.max_entries:,} memories (memory.max_entries); delete some"
            )
            raise WrongState("too_many_memories", message)

    def _require_writer(self, caller: Principal, scope: Scope) -> None:
        who = self._settings.shared_writers
        if scope == "shared" and not (
            caller.is_admin or who == "all" or (who == "users" and caller.kind == "user")
        ):
            raise Forbidden(f"Only {who.removesuffix('s')}s may write shared memories; keep it private")

    def _require_may_change(self, caller: Principal, entry: Memory) -> None:
        if not caller.is_admin and entry.owner != owner_of(caller):
            raise Forbidden("Only its owner or an admin can change a shared memory")
        self._require_writer(caller, entry.scope)


def new_id() -> str:
    return f"mem_{secrets.token_hex(12)}"


def _joined(*lists: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for each in lists for item in each))
