"""`mcp-gateway store export` and `store import`."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gateway.cli.failures import one_line_errors
from gateway.cli.output import counting
from gateway.clock import Clock
from gateway.settings.loader import load_settings
from gateway.store.backup import BadBackup, Progress, export_store, import_store
from gateway.store.contract import Store, StoreError
from gateway.store.engines import open_store, sqlite_path


def run_export(config: Path, file: Path) -> None:
    with _errors(file):
        url = load_settings(config, os.environ).store
        if (path := sqlite_path(url)) and not path.exists():
            raise StoreError(f"{path} does not exist")
        with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            try:
                count = _transfer(export_store, url, stream)
                stream.flush()
                os.fsync(stream.fileno())
            except BaseException:
                file.unlink()
                raise
    print(f"Exported {count} items to {file}")


def run_import(config: Path, file: Path) -> None:
    with _errors(file), file.open("rb") as stream:
        count = _transfer(import_store, load_settings(config, os.environ).store, stream)
    print(f"Imported {count} items from {file}")


@contextmanager
def _errors(file: Path) -> Iterator[None]:
    with one_line_errors():
        try:
            yield
        except (BadBackup, OSError) as error:
            sys.exit(f"error: {file}: {getattr(error, 'strerror', None) or error}")


def _transfer(move: Callable[[Store, BinaryIO, Progress], Awaitable[int]], url: str, stream: BinaryIO) -> int:
    async def run(progress: Progress) -> int:
        store = await open_store(url, Clock())
        try:
            return await move(store, stream, progress)
        finally:
            await store.close()

    with counting("items") as progress:
        return asyncio.run(run(lambda _count: progress()))
