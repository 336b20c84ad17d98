"""What people and monitoring see of the other features: the console, the OpenAPI description and metrics."""

from gateway.api.routes import Api
from gateway.console.browser import Browser
from gateway.console.changes import ChangeStream
from gateway.console.connecting import Connecting
from gateway.console.consent import ConsentPages
from gateway.console.sessions import ConsoleSessions
from gateway.console.sign_in import SignIn
from gateway.console.site import Console
from gateway.console.submissions import Submissions
from gateway.features.approvals import ApprovalsFeature
from gateway.features.auth import AuthFeature
from gateway.features.connections import ConnectionsFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.oauth import OAuthFeature
from gateway.features.telemetry import TelemetryFeature
from gateway.features.upstreams import UpstreamsFeature
from gateway.http.openapi import openapi_route


async def open_operators(
    core: Core,
    auth: AuthFeature,
    oauth: OAuthFeature,
    upstreams: UpstreamsFeature,
    connections: ConnectionsFeature,
    approvals: ApprovalsFeature,
    telemetry: TelemetryFeature,
    offered: Feature,
) -> Feature:
    """`offered` has the routes and gauges of all other features."""
    server, clock, directory = core.settings.server, core.clock, auth.directory
    browser = Browser(server.base_url)
    sessions = ConsoleSessions(
        auth.authenticator, directory.people, directory.disabling, core.fingerprints, core.store, clock
    )
    submissions = Submissions(core.store, core.calls, clock)
    console = Console(
        browser,
        sessions,
        SignIn(browser, sessions, auth.authenticator, oauth.provider_tokens, core.sealer, clock),
        submissions,
        Api([*offered.routes, *offered.console_routes]),
        directory.identities,
        auth.throttle,
        clock,
    )
    consent = ConsentPages(browser, sessions, oauth.consents, directory.people, directory.identities)
    connecting = Connecting(browser, connections.flows, submissions, auth.throttle)
    return Feature(
        http_routes=[
            openapi_route(offered.routes, server.base_url),
            telemetry.metrics.route(
                upstreams.registry,
                offered.gauges,
                core.check_ready,
                auth.authentication,
                public=server.metrics == "public",
            ),
            *console.routes(
                ChangeStream(approvals.feed, sessions, auth.throttle, clock), consent, connecting
            ),
        ]
    )
