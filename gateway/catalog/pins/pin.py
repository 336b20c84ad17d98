"""The pin of one tool, prompt or set of instructions, and every way that it changes. There is no I/O here.

A server may define the same tool differently for different viewers, so a pin can have several accepted
versions. Each stays for as long as some viewer is known to get it. Viewers who get what the gateway
itself does are not written down, which for most servers is all of them.
"""

import hashlib
from typing import Any, get_args

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.fields import encode, raw
from gateway.protocol.tools import definition_digest
from gateway.protocol.versions import Era
from gateway.upstream.lists.pinning import Viewer

MAX_VIEWERS = 1000  # of a version; any more are taken for new ones
MAX_VERSIONS, MAX_BYTES = 256, 2 << 20  # of the accepted, and of the pending
_GATEWAY = frozenset(get_args(Era))  # its ids as a viewer
_PROSE = ("description", "title")


class Version(Struct, eq=False, omit_defaults=True):
    digest: str
    definition: Raw
    viewers: list[str] = []
    change: str | None = None  # its id, while that is pending

    def add(self, viewer: str) -> None:
        if viewer not in self.viewers and (len(self.viewers) < MAX_VIEWERS or viewer in _GATEWAY):
            self.viewers.append(viewer)

    @property
    def is_gateways(self) -> bool:
        return not _GATEWAY.isdisjoint(self.viewers)


class Pin(Struct, omit_defaults=True):
    accepted: list[Version] = []  # in the order of their acceptance
    pending: list[Version] = []
    is_removed: bool = False  # from the gateway's own list

    def current(self, viewer: Viewer) -> Version | None:
        """The one that a change for this viewer is a change from."""
        return self.served_to(viewer) or next(reversed(self.accepted), None)

    def served_to(self, viewer: Viewer) -> Version | None:
        """Never another person's."""
        known = (self._held_by(each) for each in (id_of(viewer), viewer.era, *sorted(_GATEWAY)))
        return next(filter(None, known), None)

    def admits(self, viewer: Viewer, digest: str) -> bool:
        """Whether that version is accepted for the viewer, who then moves to it. Going back is a change."""
        if (seen := _with_digest(self.accepted, digest)) is None:
            return False
        if viewer.era in seen.viewers:  # whoever has a version of their own keeps that as well
            return True
        own = self._held_by(id_of(viewer)) or (self._held_by(viewer.era) if seen.is_gateways else None)
        if own is not None and self.accepted.index(seen) < self.accepted.index(own):
            return False
        self._move(id_of(viewer), seen)
        return True

    def waiting(self, digest: str) -> Version | None:
        return _with_digest(self.pending, digest)

    def leave_pending(self, viewer: Viewer, digest: str | None) -> list[Version]:
        """The viewer now gets that version, or none. Returns the pending ones that this supersedes."""
        common = self._held_by(viewer.era)
        if viewer.principal is not None and common is not None and common.digest == digest:
            return []  # perhaps only in a new session
        left = [each for each in self.pending if id_of(viewer) in each.viewers and each.digest != digest]
        self.pending = [each for each in self.pending if each not in left]
        return left

    def add_pending(self, version: Version) -> list[Version]:
        """Returns those that it has pushed out."""
        self.pending.append(version)
        return _trim(self.pending)

    def accept(self, version: Version) -> None:
        """It replaces what its viewers had, and no other version."""
        self.pending = [each for each in self.pending if each is not version]
        accepted = _with_digest(self.accepted, version.digest) or Version(version.digest, version.definition)
        self.accepted = [*(each for each in self.accepted if each is not accepted), accepted]
        for viewer in version.viewers:
            self._move(viewer, accepted)
        _trim(self.accepted)

    def _held_by(self, viewer: str) -> Version | None:
        return next((each for each in self.accepted if viewer in each.viewers), None)

    def _move(self, viewer: str, version: Version) -> None:
        if (old := self._held_by(viewer)) is not None and old is not version:
            old.viewers.remove(viewer)
            if not old.viewers:
                self.accepted.remove(old)
        version.add(viewer)
        if version.is_gateways:
            version.viewers = [each for each in version.viewers if each in _GATEWAY]


def id_of(viewer: Viewer) -> str:
    return viewer.era if viewer.is_gateway else hashlib.sha256(encode(viewer)).hexdigest()[:10]


def digest_of(definition: Raw) -> str:
    """The same whatever the order of keys, and however the prose is wrapped and indented."""
    try:
        said = msgspec.json.decode(definition)
        return str(
            definition_digest(raw(_respaced(said if isinstance(said, dict) else {"description": said})))
        )
    except RecursionError:
        return hashlib.sha256(definition).hexdigest()[:32]


def _respaced(node: Any, key: str | None = None) -> Any:
    if isinstance(node, dict):
        return {name: _respaced(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return list(map(_respaced, node))
    # As bytes, so that only ASCII counts as space: the other kinds can spell a hidden message.
    return b" ".join(node.encode().split()).decode() if key in _PROSE and isinstance(node, str) else node


def _with_digest(versions: list[Version], digest: str) -> Version | None:
    return next((each for each in versions if each.digest == digest), None)


def _trim(versions: list[Version]) -> list[Version]:
    """Takes out the oldest, but neither the newest nor the gateway's own."""
    removed, size = [], sum(len(each.definition) for each in versions)
    for each in versions[:-1]:
        if (len(versions) > MAX_VERSIONS or size > MAX_BYTES) and not each.is_gateways:
            versions.remove(each)
            removed.append(each)
            size -= len(each.definition)
    return removed
