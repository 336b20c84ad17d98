"""Finds out which remote servers want a sign-in, and what to write for them."""

import asyncio
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from gateway.cli.actions.trial import trial_gateway
from gateway.connections.discovery import NoMetadata, SetupFault
from gateway.features.gateway import Gateway
from gateway.settings.connect import Connect, ConnectOAuth
from gateway.settings.model import MemorySettings, Settings
from gateway.settings.upstream import UpstreamSettings
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.errors import UpstreamError


class SignInNeed(Struct, frozen=True):
    connect: dict[str, Any]  # as it is written in the file
    remaining: str = ""  # what the operator has to do besides


def has_credential(upstream: UpstreamSettings) -> bool:
    has_header = "authorization" in map(str.lower, upstream.headers)
    return bool(
        upstream.url is None or has_header or upstream.oauth or upstream.connect or URL(upstream.url).user
    )


async def sign_in_needs(settings: Settings, names: Collection[str]) -> dict[str, SignInNeed]:
    """Of those that have no credential. It registers nothing with their providers."""
    connect = Connect(oauth=ConnectOAuth())
    tried = {
        name: replace(upstream, connect=connect)
        for name, upstream in settings.upstreams.items()
        if name in names and not has_credential(upstream)
    }
    if not tried:
        return {}
    async with trial_gateway(
        replace(settings, upstreams=tried, memory=MemorySettings(enabled=False))
    ) as gateway:
        needs = await asyncio.gather(*(_need_of(gateway, name) for name in tried))
    return {name: need for name, need in zip(tried, needs, strict=True) if need}


async def _need_of(gateway: Gateway, name: str) -> SignInNeed | None:
    upstream = gateway.catalog.upstreams.by_name[name]
    assert isinstance(upstream, ConnectableUpstream)
    try:
        if (challenge := await upstream.health.challenge()) is None:
            return None
        await gateway.connections.flows.check(upstream)
    except UpstreamError:
        return None
    except SetupFault as fault:
        if isinstance(fault, NoMetadata) and not (challenge and challenge.resource_metadata):
            return SignInNeed({"token": {}})
        return SignInNeed({"oauth": {}}, str(fault))
    return SignInNeed({"oauth": {}})
