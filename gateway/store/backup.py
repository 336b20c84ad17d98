"""A store as a file of JSON lines: a header, one write per line, and a last line that counts them."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import BinaryIO

import msgspec
from msgspec import Struct

from gateway.store.contract import FORMAT_VERSION, Delete, Put, Store, StoreError, Write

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
    file.write(msgspec.json.encode(Header(FORMAT_VERSION)) + b"\n")
    count = 0
    async for write in store.dump():
        file.write(msgspec.json.encode(write) + b"\n")
        progress(count := count + 1)
    file.write(msgspec.json.encode(End(count)) + b"\n")
    return count


async def import_store(store: Store, file: BinaryIO, progress: Progress) -> int:
    """The whole file is checked before anything is written. An import that was cut short can be run again."""
    digest = hashlib.sha256()
    for write, _ in _writes(file):
        digest.update(msgspec.json.encode(write, order="deterministic"))
    marker = await store.get(*_UNFINISHED)
    if marker is None or marker.value != digest.digest():
        if await _has_data(store):
            raise StoreError("it already holds data; import into a new file or an empty Redis database")
        await store.commit([Put(*_UNFINISHED, digest.digest())])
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
            if item.format != FORMAT_VERSION:
                raise BadBackup(f"it has store format {item.format}, and this release reads {FORMAT_VERSION}")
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
