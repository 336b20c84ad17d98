"""What each principal has been exposed to. It is in the store, so that every replica knows at once."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.policy.conditions import Variables
from gateway.policy.current import CurrentPolicy
from gateway.policy.plan import Plan
from gateway.protocol.fields import encode
from gateway.store.contract import Put, Store, StoreError, time_rank
from gateway.store.grouped import GroupedChanges
from gateway.store.table import Table

MAX_SOURCES = 5  # of one label
EVERYONE = "all"


class Source(Struct, frozen=True):
    """A call that gave a label."""

    name: str  # of its tool or prompt, a resource's URI, or a memory's id
    time: datetime
    arguments: str | None = None  # their start, masked


class Label(Struct, frozen=True):
    name: str
    since: datetime
    expires_at: datetime
    sources: tuple[Source, ...]  # the latest, newest first


class Exposure(Struct, frozen=True):
    principal: str
    person: str | None  # who may clear it
    labels: tuple[Label, ...]

    def at(self, now: datetime) -> "Exposure":
        return replace(self, labels=tuple(label for label in self.labels if label.expires_at > now))


def names_of(labels: Sequence[Label]) -> tuple[str, ...]:
    return tuple(sorted({label.name for label in labels}))


def circumstances_of(now: datetime, labels: Sequence[str] | None) -> Variables:
    return {"now": now} if labels is None else {"now": now, "labels": list(labels)}


def index_of(whose: str) -> str:
    """Of a principal's own, and their agents'."""
    return f"of:{whose}"


class Labels:
    def __init__(self, policy: CurrentPolicy, store: Store, clock: Clock, background: Background) -> None:
        self._policy = policy
        self.records = Table(store, "labels", Exposure)
        self._changes = GroupedChanges(store, self.records.name, Exposure, self._put, background)
        self._clock = clock

    async def of(self, principal: str) -> tuple[Label, ...]:
        exposure, _ = await self.records.get(principal)
        return exposure.at(self._clock.moment()).labels if exposure else ()

    async def circumstances(
        self, plan: Plan, principal: Principal, also: Sequence[Label] = (), begun: str | None = None
    ) -> Variables | None:
        """As much of them as the plan needs. `begun` names the subject of a call that has asked a question:
        a label that nothing else has given must not stop the answer."""
        if not plan.varies:
            return None
        try:
            found = await self.of(principal.id) if plan.reads_labels else ()
            others = (label for label in found if any(source.name != begun for source in label.sources))
            labels = names_of([*others, *also]) if plan.reads_labels else None
        except StoreError:
            if plan.needs_labels:
                raise
            labels = None  # a shadow rule stops nothing
        return circumstances_of(self._clock.moment(), labels)

    async def give(self, principal: Principal, lives: Mapping[str, float], source: Source) -> None:
        """`lives` has the seconds for which each is to stay. None is ever shortened."""

        def change(values: dict[str, Exposure | None]) -> None:
            held = exposure.labels if (exposure := values[principal.id]) else ()
            labels = {label.name: label for label in held if label.expires_at > source.time}
            for name, life in lives.items():
                ends = source.time + timedelta(seconds=life)
                old = labels.get(name) or Label(name, source.time, ends, ())
                sources = _with_newest(source, old.sources)
                labels[name] = Label(name, old.since, max(ends, old.expires_at), sources)
            values[principal.id] = Exposure(principal.id, principal.person, tuple(labels.values()))

        await self._changes.apply([principal.id], change)

    async def pass_on(self, principal: Principal, labels: Collection[str], source: str) -> None:
        """Those of stored content, for as long as policy ever gives them."""
        if labels:
            lives = {label: self._policy.rulebook.label_life(label) for label in labels}
            await self.give(principal, lives, Source(source, self._clock.moment()))

    def _put(self, key: str, exposure: Exposure, version: str) -> Put:
        rank = time_rank(min(label.since for label in exposure.labels).timestamp())
        indexes = dict.fromkeys((EVERYONE, index_of(key), index_of(exposure.person or key)), rank)
        ends = max(label.expires_at for label in exposure.labels).timestamp()
        return Put(self.records.name, key, encode(exposure), version, ends, indexes)


def _with_newest(new: Source, sources: tuple[Source, ...]) -> tuple[Source, ...]:
    """Many calls of one tool push out that tool's earlier ones first, so they cannot hide another's."""
    kept = [new] + [old for old in sources if old.arguments != new.arguments or old.name != new.name]
    if len(kept) > MAX_SOURCES:
        names = [source.name for source in kept]
        last_repeated = (place for place in range(MAX_SOURCES, 0, -1) if names.index(names[place]) < place)
        del kept[next(last_repeated, MAX_SOURCES)]
    return tuple(kept)
