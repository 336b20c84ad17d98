"""What the `store` commands do."""

import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from gateway.base.clock import Clock
from gateway.cli.files import new_private_file, reporting
from gateway.cli.output import counting
from gateway.cluster.upgrade import upgrade_store
from gateway.settings.loader import load_settings
from gateway.store.backup import BadBackup, Progress, export_store, import_store
from gateway.store.contract import Store, StoreError
from gateway.store.engines import open_store, sqlite_path


def run_export(config: Path, file: Path, as_json: bool) -> None:
    if str(file) == "-":
        sys.exit("error: name a file; an export holds secrets, so it is not written to standard output")
    with reporting(file):
        url = load_settings(config, os.environ).store
        if (path := sqlite_path(url)) and not path.exists():
            raise StoreError(f"{path} does not exist")
        with new_private_file(file) as stream:
            count = _transfer(export_store, url, stream)
    print(json.dumps({"exported": count}) if as_json else f"Exported {count} items to {file}")


def run_import(config: Path, file: Path, as_json: bool) -> None:
    with reporting(file, BadBackup), file.open("rb") as stream:
        count = _transfer(_import_and_migrate, load_settings(config, os.environ).store, stream)
    print(json.dumps({"imported": count}) if as_json else f"Imported {count} items from {file}")


async def _import_and_migrate(store: Store, stream: BinaryIO, progress: Progress) -> int:
    count = await import_store(store, stream, progress)
    await upgrade_store(store)
    return count


def _transfer(move: Callable[[Store, BinaryIO, Progress], Awaitable[int]], url: str, stream: BinaryIO) -> int:
    async def run(progress: Progress) -> int:
        store = await open_store(url, Clock())
        try:
            return await move(store, stream, progress)
        finally:
            await store.close()

    with counting("items") as progress:
        return asyncio.run(run(lambda _count: progress()))
