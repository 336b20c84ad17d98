"""Format 4 finds the people among the principals, and the keys that a person has."""

from msgspec.structs import replace

from gateway.store.contract import Put
from gateway.store.format_2 import also_in, fields_in, value_of


def _principal(record: Put) -> list[Put]:
    return also_in(record, ["people"] if value_of(fields_in(record), "kind") == "user" else [])


def _key(record: Put) -> list[Put]:
    key = fields_in(record, "key")
    if value_of(key, "kind") != "user":
        return [record]
    own = {f"user:{value_of(key, 'principal')}": record.indexes["all"]}
    return [replace(record, indexes=record.indexes | own)]


MIGRATION = {"principals": _principal, "keys": _key}
