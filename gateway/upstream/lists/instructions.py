"""A server's instructions, as its pins let them be served."""

import asyncio
from collections.abc import Mapping

from gateway.base.background import Background
from gateway.base.principal import Principal
from gateway.protocol.capabilities import Offer
from gateway.protocol.fields import raw, read
from gateway.protocol.versions import Era
from gateway.upstream.lists.pinning import INSTRUCTIONS, Comparison, Viewer
from gateway.upstream.lists.served import ServedDefinitions

MAX_CHARACTERS = 32_000


class ServedInstructions:
    def __init__(
        self, definitions: ServedDefinitions, holder: Principal | None, background: Background
    ) -> None:
        """`holder` is whose account they were given to, if that is one person's."""
        self._definitions = definitions
        self._holder = holder
        self._background = background
        self._compared: dict[Era, Comparison] = {}
        self._comparing: dict[Era, asyncio.Task[Comparison]] = {}

    async def get(self, era: Era, offers: Mapping[Era, Offer]) -> str:
        if not self._definitions.is_enforced:
            return _text(offers[era])
        comparison = (
            await asyncio.shield(task) if (task := self._compare(era, offers)) else self._compared[era]
        )
        return read({**comparison.definitions, **comparison.unaccepted}[INSTRUCTIONS], str) or ""

    def compare_all(self, offers: Mapping[Era, Offer]) -> None:
        """In the background."""
        for era in offers if self._definitions.is_pinned else ():
            self._compare(era, offers)

    def _compare(self, era: Era, offers: Mapping[Era, Offer]) -> asyncio.Task[Comparison] | None:
        """None if they are known to be accepted."""
        definitions, earlier = {INSTRUCTIONS: raw(_text(offers[era]))}, self._compared.get(era)

        async def compare() -> Comparison:
            viewer = Viewer(era, principal=self._holder)
            try:
                self._compared[era] = await self._definitions.compare(
                    "instructions", viewer, definitions, earlier, offers
                )
            finally:
                del self._comparing[era]
            return self._compared[era]

        is_known = earlier and earlier.definitions == definitions and self._definitions.is_settled(earlier)
        if not is_known and era not in self._comparing:
            self._comparing[era] = self._background.spawn(compare())
        return self._comparing.get(era)


def _text(offer: Offer) -> str:
    return offer.instructions.strip()[:MAX_CHARACTERS]
