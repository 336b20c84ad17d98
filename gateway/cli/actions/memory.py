"""What the `memory` commands do."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gateway.base.errors import RequestError
from gateway.base.escaping import visible
from gateway.cli.access import GatewayAccess
from gateway.cli.api_client import ApiClient, run
from gateway.cli.files import new_private_file, reporting
from gateway.cli.output import counting, print_record
from gateway.memory.routes import Portable

# So that a request of the longest entries stays within the default limits.request_bytes.
BATCH = 100


def run_export(access: GatewayAccess, file: Path | None, owner: str | None, as_json: bool) -> None:
    async def export(client: ApiClient) -> int:
        count = 0
        with counting("memories") as progress:
            async for item in client.items("GET /v1/memories", owner=owner, limit=BATCH):
                stream.write(msgspec.json.encode(item) + b"\n")
                progress()
                count += 1
        return count

    with reporting(file), new_private_file(file) if file else nullcontext(sys.stdout.buffer) as stream:
        count = run(access, export)
    if file:
        print_record({"exported": count}, as_json)


def run_import(access: GatewayAccess, file: Path, owner: str | None, as_json: bool) -> None:
    async def send(client: ApiClient) -> Counter[str]:
        totals, items = Counter(imported=0, skipped=0), _items(file, owner)
        with counting("memories") as progress:
            while batch := list(islice(items, BATCH)):
                try:
                    totals.update(await client.call("POST /v1/memories/import", body={"items": batch}))
                except RequestError as error:
                    done = f"{totals['imported']} were imported before that, and a new run skips those"
                    raise RequestError(error.code, f"{error}. {done}") from None
                for _ in batch:
                    progress()
        return totals

    with reporting(file):
        for _ in _items(file, owner):  # all of it is checked before any is sent
            pass
        print_record(run(access, send), as_json)


def _items(file: Path, owner: str | None) -> Iterator[Portable]:
    ids = set[str | None]()
    with file.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    if text.startswith("["):
                        raise ValueError("it starts a list; put one entry on each line instead")
                    given = {"owner": owner, **msgspec.json.decode(text, type=dict[str, Any])}
                    if given["owner"] is None:
                        raise ValueError("it names no owner; add one, or pass --owner")
                    if isinstance(given.get("scope"), str):
                        given["scope"] = given["scope"].lower()
                    item = msgspec.convert(given, Portable)
                    item.check()
                    if item.id and item.id in ids:
                        raise ValueError("an earlier line has the same id; change it, or leave ids out")
                    ids.add(item.id)
                    yield item
            except UnicodeDecodeError:
                sys.exit(f"error: {file}:{number}: not UTF-8 text; save the file as UTF-8")
            except (ValueError, RecursionError, RequestError) as error:
                sys.exit(f"error: {file}:{number}: {visible(str(error))}")
