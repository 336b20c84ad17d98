"""`connect`, as an upstream sees it: whose account a caller uses, and what the upstream needs of one."""

from collections.abc import Callable
from typing import Protocol

from gateway.base.principal import ANONYMOUS, Principal
from gateway.base.signals import Signal
from gateway.protocol.errors import Refusal
from gateway.settings.connect import Connect
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.auth.contract import Credential
from gateway.upstream.errors import Unavailable

EVERYONE = " "  # the holder under `by: admin`. No principal can have this id


class Account(Protocol):
    id: str  # another one each time that its holder connects
    holder: str

    @property
    def has_ended(self) -> bool:
        """It takes no new calls. Its last token serves those that are running, and ends its sessions."""

    @property
    def is_void(self) -> bool:
        """Its person has been disabled, and it is about to be removed."""

    @property
    def is_rejected(self) -> bool: ...

    async def credential(self) -> Credential:
        """Raises Unavailable."""

    def rejected(self, credential: Credential) -> bool:
        """As for a CredentialSource."""

    def accepted(self) -> None:
        """The server has taken a request."""

    async def refused(self, refusal: Unavailable) -> Unavailable:
        """What a 401 or 403 means, once no better credential is to be had."""

    def masked(self, data: bytearray) -> bytearray:
        """What the server has sent, without the token."""


class UpstreamAccounts(Protocol):
    changed: Signal[[str, str | None]]  # with the holder, and the id of the account that they now have

    async def find(self, holder: str) -> Account | None: ...

    def has_expired(self, holder: str) -> bool:
        """Whether that is why the last `find` gave none."""

    def close(self) -> None: ...


OpenAccounts = Callable[[str, UpstreamSettings], UpstreamAccounts]


def holder_for(connect: Connect, principal: Principal) -> str:
    """A personal agent uses its person's account, and a service agent only its own."""
    return EVERYONE if connect.by == "admin" else principal.charged_to


def has_person_to_connect(connect: Connect, principal: Principal) -> bool:
    """Whether the person at its client can make the connection that it would use."""
    if connect.by == "admin":
        return "admin" in (principal.owner_roles if principal.personal else principal.roles)
    return principal.kind == "user" or principal.personal


def connection_required(
    upstream: str, connect: Connect, link: str, principal: Principal, cause: str
) -> Refusal:
    if has_person_to_connect(connect, principal):
        remedy = f"Ask the user to connect at {link} , and tell you when they have."
    elif connect.by == "admin":
        remedy = f"Tell the user that an admin has to connect it, at {link} ."
    elif principal.id == ANONYMOUS.id:
        remedy = (
            f"Tell the user that this client has to sign in first, and that they then connect at {link} ."
        )
    else:
        remedy = f"Tell the user that an admin has to connect one for the agent '{principal.id}', at {link} ."
    advice = f"The request did not run. {remedy}"
    return Refusal("connection_required", cause, advice, upstream=upstream, url=link)
