"""What one of the gateway's MCP URLs serves. It narrows what policy allows, and never widens it."""

from msgspec import Struct


class Endpoint(Struct, frozen=True):
    name: str | None = None  # what follows /mcp/. Sessions and tasks are bound to it.
    upstreams: tuple[str, ...] | None = None  # None: all of them, whichever those are
    prefixed: bool = True  # if not, tools and prompts keep their upstream's own names
    builtins: bool = True  # if not, only those that a held call needs

    @classmethod
    def of_upstream(cls, name: str) -> "Endpoint":
        return cls(name, (name,), prefixed=False, builtins=False)

    def serves(self, upstream: str) -> bool:
        return self.upstreams is None or upstream in self.upstreams


MAIN_ENDPOINT = Endpoint()
