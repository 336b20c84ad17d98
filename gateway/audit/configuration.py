"""Records each change of the configuration once, however many processes see it."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import asdict, replace

from gateway.audit.log import ITSELF, AuditLog
from gateway.base.sealing import Fingerprints
from gateway.settings.model import Settings
from gateway.store.contract import ABSENT, EVEN_IF_FULL, Put, Store
from gateway.store.retry import retry_on_conflict

_RECORDED = ("gateway", "configuration")
_UPSTREAM = "upstreams."


class ConfigurationAudit:
    """The store has a fingerprint of each section as it was last recorded, and never a value."""

    def __init__(self, audit: AuditLog, fingerprints: Fingerprints, store: Store) -> None:
        self._audit = audit
        self._fingerprints = fingerprints
        self._store = store

    @retry_on_conflict
    async def note(self, action: str, settings: Settings, policy: object) -> None:
        """`policy` is the content of the policy files."""
        sections = asdict(settings) | {_UPSTREAM + name: each for name, each in settings.upstreams.items()}
        # Replicas of one gateway may listen at different addresses.
        sections |= {"policy": policy, "server": replace(settings.server, host="any", port=0)}
        now = {name: self._fingerprints.of(value) for name, value in sections.items()}
        stored = await self._store.get(*_RECORDED)
        before = msgspec.json.decode(stored.value, type=dict[str, str]) if stored else {}
        if now != before:
            noted = Put(*_RECORDED, msgspec.json.encode(now), stored.version if stored else ABSENT)
            record = self._audit.record(ITSELF, action, "configuration", **_difference(before, now))
            await self._store.commit([noted, record, EVEN_IF_FULL])


def _difference(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, list[str]]:
    names = sorted(name for name in {*before, *now} if before.get(name) != now.get(name))
    return {
        "changed": [name for name in names if not name.startswith(_UPSTREAM)],
        "upstreams": [name.removeprefix(_UPSTREAM) for name in names if name.startswith(_UPSTREAM)],
    }
