"""Who is calling. Every credential resolves to one of these."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Kind = Literal["user", "agent"]
Role = Literal["admin", "approver", "auditor"]

MAX_ID_LENGTH = 200


class Principal(Struct, frozen=True, cache_hash=True):
    id: str
    kind: Kind = "user"
    owner: str | None = None
    groups: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    credential: str | None = None  # names the key or token that was presented; never the secret
    # Of the static token or the issuer that vouched for it, to tell later whether that is still configured.
    fingerprint: str | None = None
    personal: bool = False  # an agent that acts with its owner's rights, and has none of its own
    owner_roles: tuple[Role, ...] = ()  # of such an agent: only for policy to judge its owner by

    @property
    def rights(self) -> "Principal":
        """All that policy or an upstream can know of it: itself, whichever credential it came with."""
        return replace(self, credential=None, fingerprint=None)

    @property
    def is_admin(self) -> bool:
        return "admin" in self.roles

    @property
    def oversees(self) -> bool:
        """Whether it may read everyone's activity and decisions."""
        return self.is_admin or "auditor" in self.roles

    @property
    def person(self) -> str | None:
        """The user whom it is, or whose agent of either sort."""
        return self.id if self.kind == "user" else self.owner

    @property
    def charged_to(self) -> str:
        """Whose limits its requests count against."""
        return self.owner if self.personal and self.owner else self.id

    def flaw(self) -> tuple[str, str] | None:
        """The field that makes this principal impossible, and why."""
        for field, name in (("principal", self.id), ("owner", self.owner)):
            if name == ANONYMOUS.id:
                return field, f"'{name}' is reserved for callers without a credential"
            if name is not None and not _is_id(name):
                return field, f"must be 1 to {MAX_ID_LENGTH} printable characters, with no space at an end"
        if self.kind == "agent" and self.roles:
            return "roles", "an agent cannot hold roles"
        if self.kind == "user" and self.owner is not None:
            return "owner", "only an agent has an owner; set kind to agent"
        if self.owner == self.id:
            return "owner", "an agent's owner is a user, not the agent itself"
        return None


ANONYMOUS = Principal("anonymous", kind="agent")


def _is_id(name: str) -> bool:
    return 0 < len(name) <= MAX_ID_LENGTH and name.isprintable() and name == name.strip()
