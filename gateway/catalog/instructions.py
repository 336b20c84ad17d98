"""Composes the instructions that `initialize` and `server/discover` give to a model."""

from collections.abc import Callable, Sequence

from gateway.protocol.call import Caller

# A built-in feature's advice to one caller, or None if it does not apply to them. Clients cut
# instructions short, so these come first, and together stay under 1,000 characters.
Guidance = Callable[[Caller], str | None]
MAX_UPSTREAM_CHARACTERS = 32_000


class Instructions:
    def __init__(self, guidance: Sequence[Guidance], operator: str) -> None:
        self._guidance = guidance
        self.operator = operator

    def compose(self, caller: Caller, upstreams: dict[str, str]) -> str:
        parts = [*(advise(caller) for advise in self._guidance), self.operator.strip()]
        for name, text in upstreams.items():
            if text := text.strip()[:MAX_UPSTREAM_CHARACTERS]:
                parts.append(f"## {name}\n{text}")
        return "\n\n".join(part for part in parts if part)
