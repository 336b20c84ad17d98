"""Who is calling, and for how long that holds."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from gateway.audit.routes import audit_routes
from gateway.auth.authenticator import Authenticator
from gateway.auth.directory import Directory
from gateway.auth.open_requests import OpenRequests
from gateway.auth.own_routes import own_routes
from gateway.auth.people_routes import people_routes
from gateway.auth.revocations import IsWithdrawn, Revocations
from gateway.auth.routes import auth_routes
from gateway.base.clock import Clock
from gateway.features.core import Core
from gateway.features.feature import Feature, Job
from gateway.http.authentication import Authentication
from gateway.http.resource import ProtectedResource
from gateway.http.throttle import Throttle
from gateway.http.well_known import resource_metadata_route
from gateway.pipeline.call import Step
from gateway.pipeline.steps.still_authorized import still_authorized
from gateway.store.reconciler import Reconciler


@dataclass(kw_only=True)
class AuthFeature(Feature):
    still_authorized: Step
    directory: Directory
    authenticator: Authenticator
    revocations: Revocations
    open_requests: OpenRequests
    resource: ProtectedResource
    authentication: Authentication
    throttle: Throttle
    clock: Clock

    def on_withdrawal(self, stop: Callable[[IsWithdrawn], Awaitable[None]]) -> Job:
        """For a feature that keeps a credential's work running after its request has ended."""
        return Reconciler(
            partial(stop, self.revocations.is_withdrawn), self.clock, self.authenticator.changes
        ).run


async def open_auth(core: Core) -> AuthFeature:
    settings, clock = core.settings, core.clock
    directory = Directory(core.audit, core.store, clock, core.background)
    authenticator = Authenticator(directory, core.fingerprints, core.proxies, clock, core.background)
    core.stack.push_async_callback(authenticator.close)
    await authenticator.check(settings.auth)
    authenticator.use(settings.auth)
    await directory.poll()  # so that nobody who is disabled gets a first request in
    revocations = Revocations(authenticator, directory, clock)
    open_requests = OpenRequests(authenticator, revocations, clock, core.background)
    resource = ProtectedResource(settings)
    return AuthFeature(
        routes=[
            *auth_routes(directory.keys, directory.identities),
            *own_routes(directory, settings.server.base_url + settings.server.path),
            *people_routes(directory, clock),
            *audit_routes(core.audit, clock),
        ],
        http_routes=[resource_metadata_route(settings.server.base_url, resource)],
        jobs=[
            revocations.poll_forever,
            open_requests.watch_forever,
            Reconciler(directory.restore, clock, core.rollbacks.noticed).run,
        ],
        on_reload=[lambda new: authenticator.use(new.auth), resource.use],
        still_authorized=still_authorized(revocations),
        directory=directory,
        authenticator=authenticator,
        revocations=revocations,
        open_requests=open_requests,
        resource=resource,
        authentication=Authentication(authenticator, open_requests, resource, clock),
        throttle=Throttle(settings.limits, core.in_flight, clock),
        clock=clock,
    )
