"""The MCP endpoints, for clients of both eras."""

from gateway.features.approvals import ApprovalsFeature
from gateway.features.auth import AuthFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.router import RouterFeature
from gateway.features.upstreams import UpstreamsFeature
from gateway.frontend.endpoint import EndpointHandler
from gateway.frontend.legacy.methods import LegacyMethods
from gateway.frontend.legacy.sessions import Sessions
from gateway.frontend.legacy.tasks import LegacyTasks
from gateway.frontend.legacy.transport import LegacyFrontend
from gateway.frontend.legacy.watches import SessionWatches
from gateway.frontend.modern import ModernFrontend
from gateway.frontend.subscriptions import Subscriptions


async def open_frontend(
    core: Core,
    auth: AuthFeature,
    upstreams: UpstreamsFeature,
    approvals: ApprovalsFeature,
    mcp: RouterFeature,
) -> Feature:
    settings, relay, clock, router = core.settings, core.relay, core.clock, mcp.router
    subscriptions = Subscriptions(router, upstreams.changes, approvals.feed, clock)
    modern = ModernFrontend(router, subscriptions, core.server_info, clock)
    watches = SessionWatches(router)
    sessions = Sessions(
        settings.sessions,
        core.store,
        upstreams.changes,
        watches,
        router.end_session,
        relay,
        clock,
        core.background,
    )
    tasks = LegacyTasks(router, upstreams.tasks, clock)
    methods = LegacyMethods(router, sessions, watches, tasks, relay, core.server_info)
    legacy = LegacyFrontend(
        settings, sessions, methods, auth.throttle, auth.open_requests, approvals.feed, clock, core.calls
    )
    handler = EndpointHandler(
        settings.limits, mcp.endpoints.find, auth.throttle, modern, legacy, mcp.tool_calls
    )
    return Feature(
        http_routes=handler.routes(settings.server.path, auth.authentication),
        jobs=[sessions.sweep_forever, auth.on_withdrawal(sessions.stop_watches)],
        on_drain=[subscriptions.stop, sessions.hang_up],
    )
