"""Compares what a server lists with the stored pins, and accepts changes to them."""

import asyncio
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
import structlog
from cachetools import TTLCache
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.audit.log import ITSELF, AuditLog
from gateway.base.clock import Clock
from gateway.base.errors import not_found
from gateway.base.signals import Signal
from gateway.catalog.pins.changes import Consequences, ToolChange, ToolChanges
from gateway.catalog.pins.detection import Detection
from gateway.catalog.pins.pin import Pin
from gateway.cluster.relay import Relay, Serving
from gateway.protocol.fields import encode
from gateway.store.contract import ABSENT, Put, Store, StoreError, Write
from gateway.store.retry import retry_on_conflict
from gateway.store.table import Table
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.pinning import PINNED_FEATURES, Comparison, PinKind, PinsChanged, Sighting

log = structlog.get_logger()

BATCH, BATCH_BYTES = 100, 1 << 20  # of definitions, in one commit
DAY = 86400
REMOVED_SECONDS = 90 * DAY  # how long the pin of a removed tool is kept
# What one upstream's changes may add to the store in a day. Each counts for more than its own size.
DAILY_BYTES, BYTES_PER_CHANGE = 64 << 20, 2048
FIRST_SIGHT_SECONDS = 60  # after one list of a kind, for that of the other era or with every capability
WARNING_SECONDS = 600  # between repeats
_CAPABLE = " capable"
_TOPIC = "pins changed"


class PinnedUpstream(Struct):
    """The lists here are named by their kind and era, and whether they are for a capable client."""

    unseen: list[str]  # those that it offered when it was first seen, and has not given yet
    names: dict[str, list[str]] = {}  # in the gateway's own, to tell when one is removed
    first_seen: dict[str, float] = {}  # by kind alone


class PinStore:
    def __init__(
        self,
        changes: ToolChanges,
        consequences: Sequence[Consequences],
        base_url: str,
        audit: AuditLog,
        relay: Relay,
        store: Store,
        clock: Clock,
    ) -> None:
        self.changed: Signal[[PinsChanged]] = Signal()  # by any node
        self.recorded: Signal[[ToolChange]] = Signal()  # by this one
        self._changes = changes
        self._consequences = consequences
        self._review_url = f"{base_url}/console/tool-changes"
        self._audit = audit
        self._relay = relay
        self._store = store
        self._clock = clock
        self._pins = Table(store, "pins", Pin)
        self._upstreams = Table(store, "pinned-upstreams", PinnedUpstream)
        self._warned: TTLCache[tuple[str, str], bool] = TTLCache(1024, WARNING_SECONDS, clock.now)
        relay.serve(_TOPIC, PinsChanged, self._changed_elsewhere)

    async def compare(self, sighting: Sighting) -> Comparison:
        earlier, definitions = sighting.earlier, sighting.definitions
        passed = _accepted_in(earlier)
        names = [name for name, definition in definitions.items() if passed.get(name) != definition]
        is_outdated = earlier is not None and earlier.acceptances != sighting.acceptances
        try:
            return await self._compare(sighting, list(definitions) if is_outdated else names)
        except StoreError as error:
            self._warn("cannot compare with the pins", sighting, str(error))
            pinned = {**(earlier.unaccepted if earlier else {}), **passed}
            unknown = {name: pinned.get(name) for name in names}
            return Comparison(definitions, unknown, False, acceptances=earlier.acceptances if earlier else 0)

    async def has_seen_tool(self, upstream: str, name: str) -> bool:
        return await self._store.get(self._pins.name, _key(upstream, "tool", name)) is not None

    async def accept(self, ids: Sequence[str], by: str) -> list[tuple[ToolChange, bool]]:
        """Each change as it now is, and whether this accepted it. Every node serves them when it returns."""
        outcomes: list[tuple[ToolChange, bool]] = []
        try:
            for change_id in ids:
                outcomes.append(await self._accept(change_id, by))
        finally:
            names = defaultdict[tuple[str, PinKind], set[str]](set)
            for change in (change for change, is_new in outcomes if is_new):
                names[change.upstream, change.kind].add(_name_in(change))
            for (upstream, kind), accepted in names.items():
                news = PinsChanged(upstream, kind, frozenset(accepted), accepted=True)
                await self._relay.tell_and_confirm(_TOPIC, news)
                self.changed.send(news)
        return outcomes

    @retry_on_conflict
    async def _accept(self, change_id: str, by: str) -> tuple[ToolChange, bool]:
        change, version = await self._changes.records.get(change_id)
        if change is None:
            raise not_found("change")
        if change.status != "pending":
            return change, False
        pin, pin_version = await self._pins.get(key := _key(change.upstream, change.kind, _name_in(change)))
        waiting = next((each for each in (pin.pending if pin else ()) if each.change == change.id), None)
        if pin is None or waiting is None:
            change = self._changes.resolved(change, "superseded")
            await self._store.commit([self._changes.put(change, version)])
            return change, False
        pin.accept(waiting)
        change = self._changes.resolved(change, "accepted", by)
        noted = self._audit.record(by, "tool.accepted", change.target, **_details(change))
        await self._store.commit(
            [self._changes.put(change, version), self._put(key, pin, pin_version), noted]
        )
        return change, True

    @retry_on_conflict
    async def _compare(self, sighting: Sighting, names: list[str]) -> Comparison:
        own = f"{sighting.kind} {sighting.viewer.era}"
        known, version = await self._upstreams.get(sighting.upstream)
        if known is None:
            known = PinnedUpstream(_offered(sighting))
            await self._store.commit(
                [put := Put(self._upstreams.name, sighting.upstream, encode(known), version)]
            )
            version = put.version
        if sighting.viewer.has_every_capability and own + _CAPABLE in known.unseen:
            own += _CAPABLE
        since = self._clock.now() - known.first_seen.get(sighting.kind, math.inf)
        is_first = own in known.unseen and since < FIRST_SIGHT_SECONDS
        if is_first and (passed := _accepted_in(sighting.earlier)):  # the store has lost its pins
            await self._compare(replace(sighting, definitions=passed, earlier=None), list(passed))
            return await self._compare(sighting, names)
        now = replace(known, unseen=[each for each in known.unseen if each != own])
        listed: Iterable[str] = sighting.earlier.unaccepted if sighting.earlier else ()
        if sighting.viewer.is_gateway:
            listed, now.names = known.names.get(own, ()), known.names | {own: sorted(sighting.definitions)}
        names = [*names, *(name for name in listed if name not in sighting.definitions)]
        unaccepted: dict[str, Raw | None] = {}
        done = 0
        while done < len(names):
            detection, count = await self._compare_some(sighting, names[done : done + BATCH], is_first)
            unaccepted, done = unaccepted | detection.unaccepted, done + count
        if now != known:
            await self._note(sighting, own, now.names.get(own))
        return Comparison(sighting.definitions, unaccepted, True, is_first, sighting.acceptances)

    @retry_on_conflict
    async def _note(self, sighting: Sighting, seen: str, names: list[str] | None) -> None:
        known, version = await self._upstreams.get(upstream := sighting.upstream)
        if known is not None:
            known.first_seen.setdefault(sighting.kind, self._clock.now())
            known.unseen = [each for each in known.unseen if each != seen]
            known.names |= {} if names is None else {seen: names}
            await self._store.commit([Put(self._upstreams.name, upstream, encode(known), version)])

    @retry_on_conflict
    async def _compare_some(
        self, sighting: Sighting, names: list[str], is_first: bool
    ) -> tuple[Detection, int]:
        """Also how many of them that was."""
        detection, writes = (
            Detection(sighting, self._clock.moment(), self._review_url, is_first=is_first),
            list[Write](),
        )
        keys = [_key(sighting.upstream, sighting.kind, name) for name in names]
        count = size = 0
        for name, key, record in zip(
            names, keys, await self._store.get_many(self._pins.name, keys), strict=False
        ):
            pin = msgspec.json.decode(record.value, type=Pin) if record else Pin()
            (detection.listed if name in sighting.definitions else detection.unlisted)(name, pin)
            put, count = self._put(key, pin, record.version if record else ABSENT), count + 1
            if (record is None and name in sighting.definitions) or (record and put.value != record.value):
                writes.append(put)
                if (size := size + len(put.value)) >= BATCH_BYTES:
                    break
            await asyncio.sleep(0)
        if writes:
            await self._commit(sighting, detection, writes)
        return detection, count

    async def _commit(self, sighting: Sighting, detection: Detection, writes: list[Write]) -> None:
        """The version checks of the pins cover their changes too."""
        superseded = await self._changes.records.get_many([str(each.change) for each in detection.superseded])
        writes += [self._changes.put(self._changes.resolved(change, "superseded")) for change in superseded]
        for change in detection.changes:
            writes += [
                self._changes.put(change),
                self._audit.record(ITSELF, "tool.changed", change.target, **_details(change)),
            ]
            for consequences in self._consequences:
                writes += consequences(change)
        if not detection.changes:
            await self._store.commit(writes)
            return
        counter = f"changed bytes {sighting.upstream}"
        if (spent := await self._store.counter(counter)) and spent.value >= DAILY_BYTES:
            self._warn(
                "changes are not recorded", sighting, f"they have filled the day's {DAILY_BYTES >> 20} MiB"
            )
            return
        await self._store.commit(writes)
        for change in detection.changes:
            self.recorded.send(change)
            log.warning("a definition has changed", target=change.target, **_details(change))
        names = frozenset(map(_name_in, detection.changes))
        news = PinsChanged(sighting.upstream, sighting.kind, names, accepted=False)
        self.changed.send(news)
        size = sum(len(each.before) + len(each.after) + BYTES_PER_CHANGE for each in detection.changes)
        await self._store.increment(counter, size, expires=self._clock.now() + DAY)
        await self._relay.tell_and_confirm(_TOPIC, news)

    def _warn(self, event: str, sighting: Sighting, reason: str) -> None:
        if (key := (event, sighting.upstream)) not in self._warned:
            self._warned[key] = True
            log.warning(event, upstream=sighting.upstream, reason=reason)

    def _put(self, key: str, pin: Pin, version: str) -> Put:
        expires = self._clock.now() + REMOVED_SECONDS if pin.is_removed else None
        return Put(self._pins.name, key, encode(pin), version, expires)

    async def _changed_elsewhere(self, news: PinsChanged, _serving: Serving) -> None:
        self.changed.send(news)


def _accepted_in(comparison: Comparison | None) -> dict[str, Raw]:
    if comparison is None:
        return {}
    return {name: each for name, each in comparison.definitions.items() if name not in comparison.unaccepted}


def _offered(sighting: Sighting) -> list[str]:
    lists = {f"{sighting.kind} {sighting.viewer.era}"}
    for era, offer in sighting.offers.items():
        kinds = [kind for feature, kind in PINNED_FEATURES.items() if feature in offer.features]
        lists.update(f"{kind} {era}" for kind in (*kinds, "instructions"))
        lists.update(f"{kind} {era}{_CAPABLE}" for kind in kinds if sighting.is_enforced)
    return sorted(lists)


def _key(upstream: str, kind: PinKind, name: str) -> str:
    return f"{upstream} {kind} {hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _name_in(change: ToolChange) -> str:
    return (change.tool or "").removeprefix(change.upstream + SEPARATOR)


def _details(change: ToolChange) -> dict[str, object]:
    return {name: getattr(change, name) for name in ("id", "upstream", "kind", "change", "loosened")}
