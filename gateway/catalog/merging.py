"""Several upstreams' lists as one: who keeps a name, and what policy leaves a caller."""

import asyncio
from collections.abc import Container, Mapping, Sequence

from gateway.base.principal import ANONYMOUS, Principal
from gateway.catalog.target import Target
from gateway.catalog.visibility import FILTER_SLICE
from gateway.policy.rulebook import Rulebook
from gateway.upstream.lists.listing import Listing, ListItem, ListKind
from gateway.upstream.server import Upstream

Entries = list[tuple[Upstream, ListItem]]


def merge(
    upstreams: Sequence[Upstream], listings: Sequence[Listing], renamed: Container[tuple[str, str]] = ()
) -> tuple[Entries, dict[tuple[str, str], str]]:
    """The entries in a stable order, and those that lost their name to an earlier upstream:
    (upstream, name) to the winner. Those that are `renamed` need not keep theirs."""
    owners: dict[str, str] = {}
    entries, clashes = [], {}
    for upstream, listing in zip(upstreams, listings, strict=True):
        for exposed, entry in listing.by_exposed.items():
            if (upstream.name, exposed) in renamed or (
                owner := owners.setdefault(exposed, upstream.name)
            ) == upstream.name:
                entries.append((upstream, entry))
            else:
                clashes[upstream.name, entry.name] = owner
    return entries, clashes


async def usable(
    kind: ListKind,
    entries: Entries,
    rulebook: Rulebook,
    principal: Principal,
    allowed_pages: Mapping[Upstream, frozenset[str]],
) -> Entries:
    if not rulebook.restricts:
        return entries
    found = []
    for number, (upstream, entry) in enumerate(entries, start=1):
        plan = rulebook.fresh_plan(Target(kind, upstream, entry.name, entry).subject, principal)
        if (
            plan.usable
            or not entry.governed
            or (plan.barred_by is None and entry.name in allowed_pages.get(upstream, ()))
        ):
            found.append((upstream, entry))
        if number % FILTER_SLICE == 0:
            await asyncio.sleep(0)
    return found


def judged_as(principal: Principal, rulebook: Rulebook) -> object:
    """Equal for principals whom policy leaves the same."""
    return principal.rights if rulebook.reads_principal else principal.id == ANONYMOUS.id
