"""Composes the instructions that `initialize` and `server/discover` give to a model."""

from collections.abc import Callable, Sequence

from gateway.protocol.call import Caller

# A built-in feature's advice to one caller, or None if it does not apply to them. Clients cut
# instructions short, so these come first, and together stay under 1,000 characters.
Guidance = Callable[[Caller], str | None]


class Instructions:
    def __init__(self, guidance: Sequence[Guidance], operator: str) -> None:
        self._guidance = guidance
        self._operator = operator

    def use(self, operator: str) -> None:
        self._operator = operator

    def compose(self, caller: Caller, upstreams: dict[str, str], searching: str | None) -> str:
        """`searching` tells how to find tools, where they are not listed."""
        toolset = caller.endpoint.toolset
        parts = [searching, *(advise(caller) for advise in self._guidance), self._operator.strip()]
        parts.append(toolset.instructions.strip() if toolset else None)
        parts += [f"## {name}\n{text}" for name, text in upstreams.items() if text]
        return "\n\n".join(part for part in parts if part)
