"""Carries labels through memory: from whoever writes an entry to whoever reads it."""

from collections.abc import Sequence

from gateway.base.principal import Principal
from gateway.memory.entries import Memory
from gateway.policy.labels import Labels, names_of


async def labels_of_writer(labels: Labels, writer: Principal, when_asked: Sequence[str]) -> tuple[str, ...]:
    """A write that was held keeps the labels under which it was asked for."""
    return tuple(sorted({*names_of(await labels.of(writer.id)), *when_asked}))


async def expose(
    labels: Labels, reader: Principal, entries: Sequence[Memory], had: Sequence[str] = ()
) -> set[str]:
    """Gives the entries' labels, and returns them. Writing does not prolong those that the writer `had`."""
    given = set(had)
    for entry in entries:
        await labels.pass_on(reader, set(entry.labels) - given, entry.id)
        given.update(entry.labels)
    return given.difference(had)
