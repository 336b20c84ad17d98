"""Carries labels through memory: from whoever writes an entry to whoever reads it."""

from collections.abc import Sequence

from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.memory.entries import Memory
from gateway.policy.current import CurrentPolicy
from gateway.policy.labels import Labels, Source, names_of


class MemoryLabels:
    def __init__(self, labels: Labels, policy: CurrentPolicy, clock: Clock) -> None:
        self._labels = labels
        self._policy = policy
        self._clock = clock

    async def of_writer(self, writer: Principal, when_asked: Sequence[str]) -> tuple[str, ...]:
        """A write that was held keeps the labels under which it was asked for."""
        return tuple(sorted({*names_of(await self._labels.of(writer.id)), *when_asked}))

    async def give(self, reader: Principal, entries: Sequence[Memory]) -> None:
        """Call it before the entries are released. Each label names the first entry that has it."""
        given: set[str] = set()
        for entry in entries:
            if new := set(entry.labels) - given:
                lives = {label: self._policy.rulebook.label_life(label) for label in new}
                await self._labels.give(reader, lives, Source(entry.id, self._clock.moment()))
                given |= new
