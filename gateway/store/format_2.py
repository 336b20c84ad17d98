"""Format 2 has an index for every filter of a list. No value changes."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.store.contract import Put


def _decision(record: Put) -> list[Put]:
    held = fields_in(record, "decision")
    groups, status = value_of(held, "approvers") or [""], value_of(held, "status")
    return also_in(record, (f"{each}/{group}" for each in ("any", status) for group in groups))


def _trust(record: Put) -> list[Put]:
    return also_in(
        record, (f"approvers:{group}" for group in value_of(fields_in(record), "approvers") or [""])
    )


def _trigger(record: Put) -> list[Put]:
    handler = value_of(fields_in(record), "handler_id")
    viewers = (name.partition(":principal ") for name in record.indexes)
    return also_in(record, (f"{status}:handler {handler} for {name}" for status, _, name in viewers if name))


def _memory(record: Put) -> list[Put]:
    entry = fields_in(record, "entry")
    group = f"shared {value_of(entry, 'owner')}" if value_of(entry, "scope") == "shared" else "private"
    digests = (
        hashlib.sha256(msgspec.json.encode((group, tag))).hexdigest() for tag in value_of(entry, "tags")
    )
    return also_in(record, [f"space:{group}", *(f"tag:{digest[:32]}" for digest in digests)])


MIGRATION = {"decisions": _decision, "trust": _trust, "triggers": _trigger, "memories": _memory}


def fields_in(record: Put, within: str | None = None) -> dict[str, msgspec.Raw]:
    """Still encoded, since a call's arguments may hold JSON that Python has no value for."""
    fields = msgspec.json.decode(record.value, type=dict[str, msgspec.Raw])
    return msgspec.json.decode(fields[within], type=dict[str, msgspec.Raw]) if within else fields


def value_of(fields: dict[str, msgspec.Raw], name: str) -> Any:
    return msgspec.json.decode(fields[name])


def also_in(record: Put, names: Iterable[str]) -> list[Put]:
    """A record of these tables has the same rank in each of its indexes."""
    rank = next(iter(record.indexes.values()))
    return [replace(record, indexes=record.indexes | dict.fromkeys(names, rank))]
