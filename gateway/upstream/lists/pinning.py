"""What an upstream needs of the pins, which are kept in `catalog/pins/`."""

from collections.abc import Mapping
from typing import Literal, Protocol

from msgspec import Raw, Struct

from gateway.base.principal import Principal
from gateway.protocol.capabilities import NO_CAPABILITIES, Offer, client_capabilities
from gateway.protocol.fields import raw
from gateway.protocol.versions import Era

PinKind = Literal["tool", "prompt", "instructions"]
PINNED_FEATURES: dict[str, PinKind] = {"tools": "tool", "prompts": "prompt"}
INSTRUCTIONS = ""  # their name, as the only definition of their kind
# Many a server offers more to such a client. Under `enforce`, the gateway's first look is also as one.
EVERY_CAPABILITY = client_capabilities(
    raw(
        {
            "elicitation": {"form": {}, "url": {}},
            "sampling": {"tools": {}},
            "roots": {},
            "extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}},
        }
    ),
    "modern",
)
_CAPABLE = (EVERY_CAPABILITY.profile, EVERY_CAPABILITY.without_roots().profile)


class Viewer(Struct, frozen=True):
    """Whom a server has listed to, as far as it can tell them apart."""

    era: Era
    profile: bytes = NO_CAPABILITIES.profile
    principal: Principal | None = None

    @property
    def is_gateway(self) -> bool:
        return self.principal is None and self.profile == NO_CAPABILITIES.profile

    @property
    def has_every_capability(self) -> bool:
        return self.principal is None and self.profile in _CAPABLE


class Comparison(Struct, frozen=True):
    """Definitions by name, and those of them that are not accepted, each with its pin if it has one."""

    definitions: Mapping[str, Raw]
    unaccepted: Mapping[str, Raw | None]
    is_complete: bool = True  # if not, the pins were out of reach, and all that is new counts as unaccepted
    is_first: bool = False  # it has made the first pins of their kind
    acceptances: int = 0  # how many this process had heard of, at this upstream


class Sighting(Struct, frozen=True):
    upstream: str
    kind: PinKind
    viewer: Viewer
    definitions: Mapping[str, Raw]
    earlier: Comparison | None  # of what the same viewer saw last in this process
    offers: Mapping[Era, Offer]
    acceptances: int = 0  # after one more, a version that passed earlier may have been replaced
    is_enforced: bool = False


class PinsChanged(Struct, frozen=True):
    """On any node: changes have been found, or accepted."""

    upstream: str
    kind: PinKind
    names: frozenset[str]
    accepted: bool


class Pins(Protocol):
    async def compare(self, sighting: Sighting) -> Comparison:
        """Records each change that is not yet known. It does not raise if the store is down."""

    async def has_seen_tool(self, upstream: str, name: str) -> bool: ...
