"""The composition root: the only place where the features are wired together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import structlog
from aiohttp import web
from msgspec import Struct

from gateway import __version__
from gateway.activity import events
from gateway.activity.journal import Journal
from gateway.activity.recorder import Recorder
from gateway.activity.routes import activity_routes
from gateway.api import Route
from gateway.approvals.desk import Desk
from gateway.approvals.feed import Feed
from gateway.approvals.ledger import QUEUE, RUN_CHECK_SECONDS, Ledger
from gateway.approvals.receipts import GUIDANCE
from gateway.approvals.routes import approval_routes
from gateway.approvals.runner import Runner
from gateway.approvals.tools import approval_tools, decision_task
from gateway.approvals.trust import TrustBook
from gateway.auth.authenticator import Authenticator
from gateway.auth.keys import Keys
from gateway.auth.open_requests import OpenRequests
from gateway.auth.routes import auth_routes
from gateway.background import Background
from gateway.clock import Clock
from gateway.cluster.relay import Relay
from gateway.frontend.door import Door
from gateway.frontend.endpoint import Endpoint
from gateway.frontend.legacy import LegacyFrontend
from gateway.frontend.legacy_methods import LegacyMethods
from gateway.frontend.legacy_tasks import LegacyTasks
from gateway.frontend.modern import ModernFrontend
from gateway.frontend.session_watches import SessionWatches
from gateway.frontend.sessions import Sessions
from gateway.frontend.site import build_site
from gateway.frontend.subscriptions import Subscriptions
from gateway.frontend.throttle import Throttle
from gateway.frontend.well_known import well_known_routes
from gateway.pipeline.catalog import Catalog
from gateway.pipeline.changes import Changes
from gateway.pipeline.instructions import Instructions
from gateway.pipeline.invoke import Invoker
from gateway.pipeline.resources import ResourceRoutes
from gateway.pipeline.router import Router
from gateway.pipeline.routes import upstream_routes
from gateway.pipeline.tasks import Tasks
from gateway.pipeline.tool_calls import ToolCalls
from gateway.policy.rate_limits import RateLimits
from gateway.policy.rulebook import InForce, load_rulebook
from gateway.protocol.fields import raw
from gateway.redaction import Redactor
from gateway.sealing import Sealer, stored_secret
from gateway.settings.model import Settings
from gateway.store.backup import require_whole
from gateway.store.contract import Store, StoreError
from gateway.store.due import DueJobs
from gateway.store.engines import open_store
from gateway.upstream.credentials import IdentitySigner
from gateway.upstream.server import Shared, Upstream

log = structlog.get_logger()

HOUSEKEEPING_SECONDS = 60.0


class Gateway(Struct, frozen=True):
    site: web.Application
    routes: Sequence[Route]
    keys: Keys
    finish_calls: Callable[[], Awaitable[None]]  # those that no HTTP request here is waiting for
    cut_off_calls: Callable[[], None]


@asynccontextmanager
async def assemble(settings: Settings, clock: Clock) -> AsyncIterator[Gateway]:
    """Parts are closed in the reverse of this order: calls, the relay, upstreams, the journal, the store."""
    policy = InForce(load_rulebook(settings.policy.files, settings.policy.default), settings.auth.anonymous)
    async with AsyncExitStack() as stack:
        store = await open_store(settings.store, clock)
        stack.push_async_callback(store.close)
        await require_whole(store)
        for risk in await store.risks():
            log.warning("the store may lose data", reason=risk)
        journal = Journal(store, clock)
        stack.push_async_callback(journal.close)
        redactor = Redactor(settings.secrets())
        secret = settings.secret.encode() if settings.secret else await stored_secret(store)
        sealer, signer = Sealer(secret, clock), IdentitySigner(secret, settings.server.base_url, clock)
        background, calls = Background(), Background()
        keys = Keys(store, clock, background)
        authenticator = Authenticator(keys, store, clock)
        stack.push_async_callback(authenticator.close)
        await authenticator.configure(settings)

        info = raw({"name": settings.server.name, "version": __version__})
        relay, changes = Relay(store, clock), Changes()
        shared = Shared(
            gateway_info=info,
            max_tool_name=settings.server.max_tool_name,
            response_bytes=settings.limits.response_bytes,
            list_ttl=settings.list_cache.ttl_ms / 1000,
            session_timeout=settings.sessions.timeout,
            announce=changes.announce,
            signer=signer,
            store=store,
            relay=relay,
            clock=clock,
        )
        upstreams = [Upstream(name, upstream, shared) for name, upstream in settings.upstreams.items()]
        stack.push_async_callback(lambda: asyncio.gather(*(upstream.close() for upstream in upstreams)))
        stack.push_async_callback(relay.close)
        stack.push_async_callback(background.close)
        stack.push_async_callback(calls.close)

        recorder = Recorder(settings.activity, journal, redactor, clock)
        feed, trust = Feed(store), TrustBook(store, clock)
        stack.callback(await feed.open())
        ledger = Ledger(settings.approvals, settings.activity.retention, store, feed, clock)
        ledger.observers.append(trust.observe)
        runner = Runner(ledger, recorder, relay, clock, calls)
        desk = Desk(ledger, runner, trust, feed, keys, settings.server.base_url, clock)
        due_decisions = DueJobs(store, QUEUE, runner.check, clock, lease=RUN_CHECK_SECONDS, at_once=64)
        stack.push_async_callback(due_decisions.close)

        catalog = Catalog(settings.list_cache, policy)
        catalog.use(upstreams)
        catalog.add_builtins(approval_tools(desk, ledger, policy))
        resources = ResourceRoutes(catalog, store, clock)
        tasks = Tasks(catalog, resources, store, clock, partial(decision_task, desk, ledger))
        invoker = Invoker(sealer, tasks, resources)
        tool_calls = ToolCalls(catalog, policy, RateLimits(store, clock), desk, invoker, recorder)
        runner.prepare = tool_calls.prepare_approved
        instructions = Instructions(
            [lambda caller: GUIDANCE if policy.can_hold(caller) else None], operator=settings.instructions
        )
        router = Router(catalog, policy, tool_calls, invoker, resources, tasks, instructions)

        subscriptions = Subscriptions(router, changes, feed, clock)
        watches = SessionWatches(router)
        sessions = Sessions(
            settings.sessions, store, changes, watches, router.end_session, relay, clock, background
        )
        methods = LegacyMethods(router, sessions, watches, LegacyTasks(router, tasks, clock), relay, info)
        throttle = Throttle(settings.limits, clock)
        endpoint = Endpoint(
            settings.limits,
            catalog.upstreams,
            throttle,
            ModernFrontend(router, subscriptions, info, clock),
            LegacyFrontend(settings, sessions, methods, throttle, feed, clock, calls),
            tool_calls,
        )
        routes = [
            *auth_routes(keys),
            *activity_routes(store, clock),
            *approval_routes(ledger, trust, clock),
            *upstream_routes(catalog, redactor),
        ]

        async def check_ready() -> None:
            await store.ping()
            if journal.failing:
                raise StoreError("activity cannot be written")

        async def end_streams(_site: web.Application) -> None:
            feed.stop()
            subscriptions.stop()
            sessions.hang_up()

        async def finish_calls() -> None:
            await calls.finish()
            relay.leave()  # only now: until here, this process's own calls needed the others' answers
            for upstream in upstreams:
                upstream.leave()
            await relay.finish_serving()

        def cut_off_calls() -> None:
            for upstream in upstreams:
                upstream.cut_off()

        door = Door(authenticator, OpenRequests(authenticator, keys, clock, background))
        others = well_known_routes(settings.server.base_url, authenticator, signer.jwks)
        site = build_site(settings, endpoint, routes, others, door, throttle, check_ready)
        site.on_shutdown.append(end_streams)
        await relay.join()
        for upstream in upstreams:
            upstream.start()
        due_decisions.start()
        background.spawn(_warn_of_idle_globs(catalog, policy))
        background.spawn(sessions.sweep_forever())
        background.spawn(_keep_house(store, settings.activity.retention, clock))
        yield Gateway(site, routes, keys, finish_calls, cut_off_calls)


async def _warn_of_idle_globs(catalog: Catalog, policy: InForce) -> None:
    if policy.rulebook.rules or policy.rulebook.limits:
        for rule, glob in await catalog.idle_globs(policy.rulebook):
            log.warning("a glob matches no tool; rules use <upstream>__<original name>", rule=rule, glob=glob)


async def _keep_house(store: Store, retention: float, clock: Clock) -> None:
    while True:
        try:
            await store.trim(events.LOG, before=clock.now() - retention)
            await store.sweep()
        except StoreError as error:
            log.warning("cannot remove expired data", reason=str(error))
        await clock.sleep(min(HOUSEKEEPING_SECONDS, max(retention / 2, 1)))
