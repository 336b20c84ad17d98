"""A store as a file of JSON lines: a header, one write per line, and a last line that counts them."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import BinaryIO

import msgspec
from msgspec import Struct

from gateway.store.contract import DERIVED, Delete, Put, Store, StoreError, Write
from gateway.store.formats import latest_format
from gateway.store.migration import is_half_migrated, records_are_in

GROUP_WRITES = 500
GROUP_BYTES = 4 << 20
_UNFINISHED = ("gateway", "unfinished-import")

Progress = Callable[[int], None]


class BadBackup(Exception):
    pass


class Header(Struct, tag="mcp-gateway store"):
    format: int


class End(Struct, tag=True):
    writes: int


_decode = msgspec.json.Decoder(Header | End | Write).decode


async def export_store(store: Store, file: BinaryIO, progress: Progress) -> int:
    await require_whole(store)
    number = await store.format()
    if await is_half_migrated(store):
        raise StoreError("its migration has not finished; start the gateway, and then export")
    file.write(msgspec.json.encode(Header(number)) + b"\n")
    count = 0
    async for write in store.dump():
        if isinstance(write, Put) and write.table.startswith(DERIVED):
            continue
        file.write(msgspec.json.encode(write) + b"\n")
        progress(count := count + 1)
    if await store.format() != number:
        raise StoreError("a migration began during the export; export again")
    file.write(msgspec.json.encode(End(count)) + b"\n")
    return count


async def import_store(store: Store, file: BinaryIO, progress: Progress) -> int:
    """The whole file is checked before anything is written. An import that was cut short can be run again.
    What it writes is still in the file's format, until the store is migrated."""
    digest = hashlib.sha256()
    for write, _ in _writes(file):
        digest.update(msgspec.json.encode(write, order="deterministic"))
    marker = await store.get(*_UNFINISHED)
    if marker is None or marker.value != digest.digest():
        if await _has_data(store):
            raise StoreError("it already holds data; import into a new file or an empty database")
        for newer in range(await store.format() + 1, latest_format() + 1):  # if an earlier release made it
            await store.raise_format(newer)
        number = _format_of(file)
        behind = [records_are_in(number)] if number < latest_format() else []
        await store.commit([Put(*_UNFINISHED, digest.digest()), *behind])
    group: list[Write] = []
    count = size = 0
    for write, length in _writes(file):
        group.append(write)
        if len(group) >= GROUP_WRITES or (size := size + length) >= GROUP_BYTES:
            await store.commit(group)
            group, size = [], 0
        progress(count := count + 1)
    await store.commit([*group, Delete(*_UNFINISHED)])
    return count


async def require_whole(store: Store) -> None:
    if await store.get(*_UNFINISHED):
        raise StoreError("an import into it was cut short; run `mcp-gateway store import` again")


async def _has_data(store: Store) -> bool:
    async with aclosing(store.dump()) as writes:
        return await anext(writes, None) is not None


def _format_of(file: BinaryIO) -> int:
    file.seek(0)
    return msgspec.json.decode(next(filter(bytes.strip, file)).decode("utf-8-sig"), type=Header).format


def _writes(file: BinaryIO) -> Iterator[tuple[Write, int]]:
    file.seek(0)
    count, started, ended = 0, False, False
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        try:
            item = _decode(line.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise BadBackup(f"line {number} is not part of an export: {error}") from None
        if ended or isinstance(item, Header) == started:
            raise BadBackup(f"line {number} is out of place")
        if isinstance(item, Header):
            if not 1 <= item.format <= latest_format():
                raise BadBackup(
                    f"it has store format {item.format}, and this release reads up to {latest_format()}"
                )
            started = True
        elif isinstance(item, End):
            if item.writes != count:
                raise BadBackup(f"it should hold {item.writes} items, and holds {count}")
            ended = True
        else:
            count += 1
            yield item, len(line)
    if not ended:
        raise BadBackup("it is cut short: its last line is missing")
