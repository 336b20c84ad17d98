"""What a verified credential gives its bearer, and the ways in which one is turned down."""

import math

from msgspec import Struct

from gateway.base.principal import Principal


class Access(Struct, frozen=True):
    principal: Principal
    expires: float = math.inf  # from then on, it has to be verified again
    only_for: frozenset[str] | None = None  # upstreams and toolsets, if its audience is just their endpoints
    missing_scopes: tuple[str, ...] = ()  # all that its issuer requires, if it lacks any


class BadCredential(Exception):
    """The reason is for the operator's log. The caller learns only that it is not valid."""


class Expired(BadCredential):
    """A key or one of the gateway's access tokens has expired. A call that began with it may finish."""


class Disabled(BadCredential):
    """The credential is sound, but an admin has disabled its person."""
