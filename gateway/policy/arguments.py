"""Reads a call's arguments so that policy and the upstream cannot see different values in them."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from msgspec import Raw

from gateway.protocol.errors import INVALID_PARAMS, RpcError, quoted

Arguments = dict[str, Any]
T = TypeVar("T")
More = TypeVarTuple("More")

# Longer ones are judged on a thread: a condition can take time in the square of their length.
INLINE_BYTES = 2048


def _object(pairs: list[tuple[str, Any]]) -> Arguments:
    if len(found := dict(pairs)) < len(pairs):  # parsers disagree on which one counts
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise RpcError(INVALID_PARAMS, f"The arguments repeat the key {quoted(key)}")
            seen.add(key)
    return found


def _integer(text: str) -> int | float:
    """CEL's integers have 64 bits."""
    return int(text) if len(text) < 20 and abs(int(text)) < 1 << 63 else float(text)


_decode = json.JSONDecoder(object_pairs_hook=_object, parse_int=_integer).decode


def parse_arguments(encoded: Raw | bytes | None) -> Arguments:
    found = None if encoded is None else _decode(str(memoryview(encoded), "utf-8"))
    if not isinstance(found, dict) and found is not None:
        raise RpcError(INVALID_PARAMS, "The parameter 'arguments' must be an object")
    return found or {}


async def over_arguments(encoded: Raw, work: Callable[[Arguments, *More], T], *more: *More) -> T:
    if len(encoded) <= INLINE_BYTES:
        return work(parse_arguments(encoded), *more)
    return await asyncio.to_thread(lambda: work(parse_arguments(encoded), *more))
