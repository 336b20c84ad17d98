"""The MCP servers behind the gateway, and the way to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gateway.catalog.apps import Apps
from gateway.catalog.changes import Changes
from gateway.catalog.pins.routes import pin_routes
from gateway.catalog.resources import ResourceRoutes
from gateway.catalog.search.call import CALL_TOOL
from gateway.catalog.visibility import Visibility
from gateway.connections.lookup import AccountLookup
from gateway.features.auth import AuthFeature
from gateway.features.connections import AccountsFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.pins import PinsFeature
from gateway.features.policy import PolicyFeature
from gateway.features.telemetry import TelemetryFeature
from gateway.http.well_known import signing_keys_route
from gateway.pipeline.call import Step
from gateway.pipeline.content import ContentFilter, ContentFilters
from gateway.pipeline.forwarding import Forwarder
from gateway.pipeline.request_state import RequestStates
from gateway.pipeline.steps.invoke import invoke
from gateway.pipeline.tasks import TaskStore
from gateway.protocol.call import Traced
from gateway.upstream.auth.identity import IdentitySigner
from gateway.upstream.context import UpstreamContext
from gateway.upstream.registry import UpstreamRegistry


@dataclass(kw_only=True)
class UpstreamsFeature(Feature):
    invoke: Step
    registry: UpstreamRegistry
    changes: Changes
    visibility: Visibility
    apps: Apps
    resources: ResourceRoutes
    tasks: TaskStore
    content: ContentFilters
    forwarder: Forwarder
    traced: Traced  # a client's request is traced like those to upstreams


async def open_upstreams(
    core: Core,
    auth: AuthFeature,
    accounts: AccountsFeature,
    policy: PolicyFeature,
    pins: PinsFeature,
    telemetry: TelemetryFeature,
    filters: Sequence[ContentFilter],
) -> UpstreamsFeature:
    settings, store, clock = core.settings, core.store, core.clock
    changes, content = Changes(), ContentFilters(filters, clock, core.background)
    signer = IdentitySigner(core.secret, settings.server.base_url, clock)
    registry = UpstreamRegistry(
        UpstreamContext(
            gateway_info=core.server_info,
            max_tool_name=settings.server.max_tool_name,
            response_bytes=settings.limits.response_bytes,
            in_flight=core.in_flight,
            list_ttl=settings.list_cache.ttl_ms / 1000,
            session_timeout=settings.sessions.timeout,
            announce=partial(content.announce, changes.announce),
            signer=signer,
            open_accounts=partial(AccountLookup, accounts.context),
            connect_link=accounts.clients.link,
            pins=pins.store,
            proxies=core.proxies,
            redactor=core.redactor,
            fingerprints=core.fingerprints,
            on_tools_fetched=changes.tools_changed.send,
            on_full=telemetry.metrics.count_full,
            store=store,
            relay=core.relay,
            clock=clock,
            traced=telemetry.traced,
        )
    )
    core.stack.push_async_callback(registry.close)
    # Closed first, so that the calls of other processes end before their upstreams.
    core.stack.push_async_callback(core.relay.close)
    registry.use(settings.upstreams)
    pins.store.changed.connect(registry.pins_changed)
    visibility, tasks = Visibility(policy.current), TaskStore(store, clock)
    apps = Apps(registry, visibility, policy.current)
    resources = ResourceRoutes(registry, visibility, apps, store, clock)
    forwarder = Forwarder(content, RequestStates(core.sealer), tasks, resources)
    return UpstreamsFeature(
        routes=pin_routes(pins.store, pins.changes, registry),
        tools=[CALL_TOOL],
        http_routes=[signing_keys_route(signer.jwks)],
        jobs=[auth.on_withdrawal(registry.cancel_suspended)],
        on_start=[registry.start],
        invoke=invoke(forwarder, content, store),
        registry=registry,
        changes=changes,
        visibility=visibility,
        apps=apps,
        resources=resources,
        tasks=tasks,
        content=content,
        forwarder=forwarder,
        traced=telemetry.traced,
    )
