"""Files that commands read and write."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gateway.cli.failures import one_line_errors


@contextmanager
def reporting(file: Path | None, *faults: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = (OSError, *faults)
    with one_line_errors():
        try:
            yield
        except caught as error:
            sys.exit(f"error: {file or 'output'}: {getattr(error, 'strerror', None) or error}")


@contextmanager
def new_private_file(file: Path) -> Iterator[BinaryIO]:
    """It replaces nothing, only its owner can read it, and it is either whole or gone."""
    with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        try:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        except BaseException:
            file.unlink()
            raise
