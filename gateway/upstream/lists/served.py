"""From what a server lists to what the gateway serves: compared with its pins, and then overridden."""

from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

import structlog
from msgspec import Raw, Struct

from gateway.protocol.capabilities import Offer
from gateway.protocol.versions import Era
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.lists.listing import TOOLS, Listing, ListItem, ListKind
from gateway.upstream.lists.overrides import Overrides
from gateway.upstream.lists.pinning import (
    PINNED_FEATURES,
    Comparison,
    PinKind,
    Pins,
    Sighting,
    Viewer,
)

log = structlog.get_logger()

UNACCEPTED = "it is new or has changed, and no admin has accepted that yet"
_UNCOMPARED = "it could not be compared with its pin yet"


class Fetched(Struct, frozen=True):
    kind: ListKind
    listing: Listing  # the server's own
    comparison: Comparison | None  # None if it is not pinned


class ServedDefinitions:
    """Of one configured upstream, for all of its accounts."""

    def __init__(
        self, upstream: str, settings: UpstreamSettings, rename: Callable[[str], str], pins: Pins
    ) -> None:
        self._upstream = upstream
        self._rename = rename
        self._pins = pins
        self.acceptances = 0
        self.use(settings)

    def use(self, settings: UpstreamSettings) -> None:
        self.is_pinned, self.is_enforced = settings.pin != "off", settings.pin == "enforce"
        self.overrides = Overrides(settings.tools, self._rename)
        self._checks_processes = self.is_enforced and settings.command is not None
        self._forwards = settings.unlisted_tools == "forward"
        self._served = WeakValueDictionary[object, Listing]()  # equal lists are one object
        self._logged: set[str] = set()

    def is_settled(self, comparison: Comparison | None) -> bool:
        """Whether the same definitions need no comparing again."""
        if comparison is None:
            return False
        return (
            comparison.is_complete
            and not comparison.unaccepted
            and comparison.acceptances == self.acceptances
        )

    def is_in_doubt(self, fetched: Fetched | None) -> bool:
        """Whether it withholds some only because their pins were out of reach."""
        return bool(
            self.is_enforced and fetched and fetched.comparison and not fetched.comparison.is_complete
        )

    async def compared(
        self,
        kind: ListKind,
        listing: Listing,
        viewer: Viewer,
        earlier: Fetched | None,
        offers: Mapping[Era, Offer],
    ) -> Fetched:
        if not self.is_pinned or kind.feature not in PINNED_FEATURES:
            return Fetched(kind, listing, None)
        if earlier is not None and earlier.listing is listing and self.is_settled(earlier.comparison):
            return earlier
        definitions = {name: item.definitions["modern"] for name, item in listing.by_name.items()}
        before = earlier.comparison if earlier else None
        return Fetched(
            kind,
            listing,
            await self.compare(PINNED_FEATURES[kind.feature], viewer, definitions, before, offers),
        )

    async def compare(
        self,
        kind: PinKind,
        viewer: Viewer,
        definitions: Mapping[str, Raw],
        earlier: Comparison | None,
        offers: Mapping[Era, Offer],
    ) -> Comparison:
        return await self._pins.compare(
            Sighting(
                self._upstream, kind, viewer, definitions, earlier, offers, self.acceptances, self.is_enforced
            )
        )

    def served(self, fetched: Fetched) -> Listing:
        own, comparison = fetched.listing, fetched.comparison
        is_overridden = fetched.kind is TOOLS and bool(self.overrides)
        has_digests = fetched.kind is TOOLS and self._checks_processes and bool(own.by_name)
        withheld = frozenset[str]()
        if self.is_enforced and fetched.kind.feature in PINNED_FEATURES:
            withheld = frozenset(own.by_name if comparison is None else comparison.unaccepted)
        if not (withheld or is_overridden or has_digests):
            return own
        reason = UNACCEPTED if comparison and comparison.is_complete else _UNCOMPARED
        if (listing := self._served.get(key := (own, withheld, reason))) is None:
            items = [item for name, item in own.by_name.items() if name not in withheld]
            listing = own.with_only(map(ListItem.with_digest, items) if has_digests else items)
            listing.unaccepted = withheld
            for name in sorted(withheld):
                listing.withhold(name, own.by_name[name].exposed, reason)
            listing = self._served[key] = self.overrides.apply(listing) if is_overridden else listing
        return listing

    def log_warnings(self, tools: Listing) -> None:
        for warning in set(self.overrides.warnings(tools)) - self._logged:
            self._logged.add(warning)
            log.warning("an override may have no effect", upstream=self._upstream, reason=warning)

    def forwards(self, name: str, tools: Listing) -> bool:
        """Whether a tool that is not listed may be called. A server may ignore case and spaces in a name."""
        folded = name.strip().casefold()
        is_withheld = any(folded == other.strip().casefold() for other in tools.withheld)
        return self._forwards and not is_withheld and self.overrides.allows_unlisted(name)

    async def was_ever_listed(self, name: str) -> bool:
        return await self._pins.has_seen_tool(self._upstream, name)
