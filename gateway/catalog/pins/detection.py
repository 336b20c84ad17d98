"""What a server's list means for some of its pins, and which changes that makes. There is no I/O here."""

import secrets
from datetime import datetime
from typing import Literal

from msgspec import Raw
from msgspec.structs import replace

from gateway.catalog.pins.changes import ToolChange
from gateway.catalog.pins.diff import loosened
from gateway.catalog.pins.pin import Pin, Version, digest_of, id_of
from gateway.protocol.fields import fields_of, opened, raw, without
from gateway.protocol.tools import HINT_KEYS, INCIDENTAL_KEYS
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.pinning import Sighting

MAX_DEFINITION_BYTES = 1 << 20
_NULL = Raw(b"null")


class Detection:
    """`listed` and `unlisted` change the pin that they are given."""

    def __init__(self, sighting: Sighting, now: datetime, review_url: str, *, is_first: bool) -> None:
        self.changes: list[ToolChange] = []
        self.superseded: list[Version] = []
        self.unaccepted: dict[str, Raw | None] = {}
        self._sighting = sighting
        self._viewer = sighting.viewer
        self._now = now
        self._review_url = review_url
        self._is_first = is_first

    def listed(self, name: str, pin: Pin) -> None:
        viewer, earlier, definition = self._viewer, self._sighting.earlier, self._sighting.definitions[name]
        seen = Version(digest_of(definition), self._as_kept(name, definition), [id_of(viewer)])
        if is_back := pin.is_removed and viewer.is_gateway:
            pin.is_removed = False
        # Only when it moves, or two processes that get different versions would each undo the other's change.
        if earlier is None or earlier.definitions.get(name) != definition:
            self.superseded += pin.leave_pending(viewer, seen.digest)
        if pin.admits(viewer, seen.digest):
            if is_back:
                self._record(name, "added", None, seen, needs_acceptance=False)
            return
        if self._is_first and not pin.waiting(seen.digest):
            pin.accept(seen)
            return
        current, served = pin.current(viewer), pin.served_to(viewer)
        self.unaccepted[name] = served.definition.copy() if served else None
        if (waiting := pin.waiting(seen.digest)) is not None:
            waiting.add(id_of(viewer))
        else:
            seen.change = self._record(name, "changed" if current else "added", current, seen).id
            self.superseded += pin.add_pending(seen)

    def unlisted(self, name: str, pin: Pin) -> None:
        """It has left the viewer's list. Its pin stays, in case it comes back."""
        self.superseded += pin.leave_pending(self._viewer, None)
        if not self._viewer.is_gateway:  # others may still have it
            return
        if not pin.is_removed and (current := pin.current(self._viewer)):
            self._record(name, "removed", current, None, needs_acceptance=False)
        pin.is_removed = True

    def _as_kept(self, name: str, definition: Raw) -> Raw:
        if self._sighting.kind == "instructions":
            return definition
        fields = opened(definition)
        if len(definition) > MAX_DEFINITION_BYTES:
            fields = without(fields, *INCIDENTAL_KEYS)
        if (size := len(raw(fields))) > MAX_DEFINITION_BYTES:
            hints = {key: each for key, each in opened(fields.get("annotations")).items() if key in HINT_KEYS}
            fields = fields_of(annotations=hints, omitted=f"{size} bytes, which is too much to keep")
        return raw(fields | fields_of(name=name))

    def _record(
        self,
        name: str,
        change: Literal["added", "changed", "removed"],
        before: Version | None,
        after: Version | None,
        *,
        needs_acceptance: bool = True,
    ) -> ToolChange:
        upstream, kind, viewer = self._sighting.upstream, self._sighting.kind, self._viewer
        change_id = f"chg_{secrets.token_hex(12)}"
        found = ToolChange(
            id=change_id,
            upstream=upstream,
            kind=kind,
            tool=None if kind == "instructions" else upstream + SEPARATOR + name,
            change=change,
            before=before.definition if before else _NULL,
            after=after.definition if after else _NULL,
            loosened=loosened(before.definition, after.definition)
            if before and after and kind == "tool"
            else (),
            seen_by=viewer.principal.id if viewer.principal else None,
            capabilities=tuple(opened(Raw(viewer.profile))),
            withheld=needs_acceptance and self._sighting.is_enforced,
            review_url=f"{self._review_url}?upstream={upstream}&status=all#{change_id}",
            created_at=self._now,
        )
        self.changes.append(
            found if needs_acceptance else replace(found, status="accepted", resolved_at=self._now)
        )
        return found
