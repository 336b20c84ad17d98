"""What one of the gateway's MCP URLs serves. It narrows what policy allows, and never widens it."""

from dataclasses import dataclass

from msgspec import Struct

from gateway.base.globs import matcher


class Toolset(Struct, frozen=True):
    """Its globs are over `<upstream>__<original name>`."""

    tools: tuple[str, ...]
    named: frozenset[str] = frozenset()  # the upstreams that it has whatever tools they list
    whole: frozenset[str] = frozenset()  # those of them that it has every tool of
    instructions: str = ""
    searches: bool = False
    always: tuple[str, ...] = ()


@dataclass(eq=False)
class Endpoint:
    """A reload changes it in place, since sessions and streams keep theirs."""

    name: str | None = None  # what follows /mcp/. Sessions and tasks are bound to it.
    # Those that it may have tools of, such as `memory` too. None: all of them, whichever those are.
    upstreams: tuple[str, ...] | None = None
    prefixed: bool = True  # if not, tools and prompts keep their upstream's own names
    builtins: bool = True  # if not, only those that a held call needs
    toolset: Toolset | None = None

    @property
    def searches(self) -> bool:
        return self.toolset is not None and self.toolset.searches

    def serves(self, upstream: str) -> bool:
        return self.upstreams is None or upstream in self.upstreams

    def has_tool(self, upstream: str, tool: str) -> bool:
        """`tool` is `<upstream>__<original name>`."""
        return self.serves(upstream) and (self.toolset is None or bool(matcher(self.toolset.tools)(tool)))


MAIN_ENDPOINT = Endpoint()
