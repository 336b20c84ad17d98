"""Format 3 lets a user find what is their agents'."""

import msgspec
from msgspec.structs import replace

from gateway.store.contract import Put
from gateway.store.format_2 import also_in, fields_in, value_of


def _principal(record: Put) -> list[Put]:
    fields = fields_in(record)
    owner = value_of(fields, "owner")
    names = ["all", *([f"owner:{owner}"] if owner else [])]
    value = msgspec.json.encode({"id": record.key, **fields})
    return [replace(record, value=value, indexes=dict.fromkeys(names, ""))]


def _decision(record: Put) -> list[Put]:
    held = fields_in(record, "decision")
    owner, status = value_of(held, "owner"), value_of(held, "status")
    return also_in(record, (f"{each}+{owner}" for each in ("any", status) if owner))


def _trigger(record: Put) -> list[Put]:
    """Who owns its agents is in another table, so webhooks/upgrade.py finishes this."""
    has_viewers = any(":principal " in name for name in record.indexes)
    return also_in(record, ["users unknown"] if has_viewers and "users" not in fields_in(record) else [])


MIGRATION = {"principals": _principal, "decisions": _decision, "triggers": _trigger}
