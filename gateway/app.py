"""The composition root: the only place where the features are wired together."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import structlog
from aiohttp import web

from gateway import __version__
from gateway.activity import events
from gateway.activity.journal import Journal
from gateway.activity.recorder import Recorder
from gateway.activity.routes import activity_routes
from gateway.api.routes import Api, Route
from gateway.approvals.checks import ApprovalChecks
from gateway.approvals.feed import Feed
from gateway.approvals.receipts import GUIDANCE
from gateway.approvals.results import Endings
from gateway.approvals.routes import approval_routes
from gateway.approvals.runner import Runner
from gateway.approvals.service import Desk
from gateway.approvals.store import QUEUE, RUN_CHECK_SECONDS, Ledger
from gateway.approvals.tools import approval_tools, decision_task
from gateway.approvals.trust import TrustBook
from gateway.approvals.upgrade import bind_destinations
from gateway.approvals.voiding import Voiding
from gateway.auth.authenticator import Authenticator
from gateway.auth.keys import Keys
from gateway.auth.open_requests import OpenRequests
from gateway.auth.revocations import Revocations
from gateway.auth.routes import auth_routes
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.base.sealing import Fingerprints, Sealer, earlier_secret, stored_secret
from gateway.catalog.builtin import BuiltinTool
from gateway.catalog.changes import Changes
from gateway.catalog.instructions import Guidance, Instructions
from gateway.catalog.lists import Catalog
from gateway.catalog.resources import ResourceRoutes
from gateway.catalog.routes import upstream_routes
from gateway.cluster.relay import Relay
from gateway.console.browser import Browser
from gateway.console.sessions import ConsoleSessions
from gateway.console.sign_in import SignIn
from gateway.console.site import Console
from gateway.frontend.endpoint import Endpoint
from gateway.frontend.legacy.methods import LegacyMethods
from gateway.frontend.legacy.sessions import Sessions
from gateway.frontend.legacy.tasks import LegacyTasks
from gateway.frontend.legacy.transport import LegacyFrontend
from gateway.frontend.legacy.watches import SessionWatches
from gateway.frontend.modern import ModernFrontend
from gateway.frontend.subscriptions import Subscriptions
from gateway.http.authentication import Door
from gateway.http.openapi import openapi_route
from gateway.http.site import build_site
from gateway.http.throttle import Throttle
from gateway.http.well_known import well_known_routes
from gateway.memory import entries, tools
from gateway.memory.index import Search
from gateway.memory.memories import Memories
from gateway.memory.routes import memory_routes
from gateway.outbound.addresses import resolve_name
from gateway.pipeline.forwarding import Invoker
from gateway.pipeline.router import Router
from gateway.pipeline.tasks import Tasks
from gateway.pipeline.tool_calls import ToolCalls
from gateway.policy.rate_limits import RateLimits
from gateway.policy.rulebook import InForce, load_rulebook
from gateway.protocol.call import Traced, untraced
from gateway.protocol.fields import raw
from gateway.settings.document import ConfigError
from gateway.settings.model import Settings
from gateway.store.backup import require_whole
from gateway.store.contract import Store, StoreError
from gateway.store.due import DueJobs
from gateway.store.engines import open_store
from gateway.store.sweeper import Sweeper
from gateway.store.table import index
from gateway.telemetry.event_lines import EventLines
from gateway.telemetry.metrics import Metrics
from gateway.upstream.auth.access_tokens import IdentitySigner
from gateway.upstream.registry import Roster
from gateway.upstream.server import Shared
from gateway.webhooks.actions import Sources
from gateway.webhooks.dispatcher import Dispatcher
from gateway.webhooks.handlers import Handlers
from gateway.webhooks.routes import handler_routes, trigger_routes
from gateway.webhooks.sender import Sender
from gateway.webhooks.tools import webhook_tools
from gateway.webhooks.triggers import Triggers

log = structlog.get_logger()

HOUSEKEEPING_SECONDS = 60.0


@asynccontextmanager
async def assemble(settings: Settings, clock: Clock) -> AsyncIterator["Gateway"]:
    async with AsyncExitStack() as stack:
        gateway = Gateway(settings, clock, stack)
        await gateway.open()
        yield gateway


def store_routes(settings: Settings, store: Store, clock: Clock, background: Background) -> list[Route]:
    """The routes that need nothing but the store, for commands that work with no gateway running."""
    records = entries.Entries(store, clock)
    memories = Memories(settings.memory, records, Search(records, None, store, clock), clock)
    keys = Keys(store, clock, background)
    return [*auth_routes(keys), *activity_routes(store, clock), *memory_routes(memories, clock)]


class Gateway:
    """Each part is closed before those that were opened ahead of it."""

    site: web.Application

    def __init__(self, settings: Settings, clock: Clock, stack: AsyncExitStack) -> None:
        self.routes: list[Route] = []
        self.settings = settings
        self._clock = clock
        self._stack = stack
        self._info = raw({"name": settings.server.name, "version": __version__})
        self._redactor = Redactor(settings.secrets())
        self.policy = InForce(
            load_rulebook(settings.policy.files, settings.policy.default), settings.auth.anonymous
        )
        self.catalog = Catalog(settings.list_cache, self.policy)
        self._changes = Changes()
        self._confidential: set[str] = set()  # tools whose results must not linger in the store
        self._guidance: list[Guidance] = []
        self._sweepers: list[Sweeper] = []
        self._background = Background()
        self._calls = Background()  # those that no HTTP request here is waiting for

    async def open(self) -> None:
        await self._open_store()
        await self._open_identity()
        self._open_telemetry()
        self._open_upstreams()
        await self._open_memory()
        await self._open_approvals()
        await self._open_webhooks()
        self._open_pipeline()
        self._open_site()
        self._stop_withdrawn_work()
        self._stack.push_async_callback(self._background.close)
        self._stack.push_async_callback(self._calls.close)
        await self._relay.join()
        for upstream in self.catalog.upstreams.values():
            upstream.start()
        self._due_decisions.start()
        self._dispatcher.start()
        chores = (
            self._sessions.sweep_forever,
            self._handlers.refresh_forever,
            self._revocations.poll_forever,
            self._open_requests.watch_forever,
            *(sweeper.run for sweeper in self._sweepers),
            self._keep_house,
            self._warn_of_policy,
        )
        for chore in chores:
            self._background.spawn(chore())

    async def reload(self, settings: Settings) -> list[str]:
        """Put new upstreams, policy, auth and instructions in force: all of them, or if it raises, none.
        Returns which have changed."""
        self._redactor.learn(settings.secrets())
        rulebook = await asyncio.to_thread(load_rulebook, settings.policy.files, settings.policy.default)
        await asyncio.to_thread(Roster.check, settings.upstreams)
        old, earlier = self.settings, list(self.catalog.upstreams.values())
        differs = {
            "upstreams": list(settings.upstreams.items()) != list(old.upstreams.items()),
            "policy": rulebook.source != self.policy.rulebook.source,
            "auth": settings.auth != old.auth,
            "instructions": settings.instructions != old.instructions,
        }
        if any(differs.values()):
            await self.authenticator.configure(settings)
            # Nothing below waits, so no call sees a part of the change.
            self.policy.use(rulebook, settings.auth.anonymous)
            self._instructions.operator = settings.instructions
            for upstream in self._roster.use(settings.upstreams):
                upstream.start()
        if differs["upstreams"] or differs["policy"]:
            self._roster.announce_change(earlier)
            self._background.spawn(self._warn_of_policy())
        self.settings = settings
        return [name for name, changed in differs.items() if changed]

    async def finish_calls(self) -> None:
        await self._calls.finish()
        self._relay.leave()  # only now: until here, this process's own calls needed the others' answers
        for upstream in self.catalog.upstreams.values():
            upstream.leave()
        await self._relay.finish_serving()

    def cut_off_calls(self) -> None:
        for upstream in self._roster.running:
            upstream.cut_off()

    async def _open_store(self) -> None:
        settings, clock = self.settings, self._clock
        store = self._store = await open_store(settings.store, clock)
        self._stack.push_async_callback(store.close)
        await require_whole(store)
        for risk in await store.risks():
            log.warning("the store may lose data", reason=risk)
        self._journal = Journal(store, clock)
        self._stack.push_async_callback(self._journal.close)
        self._recorder = Recorder(settings.activity, self._journal, self._redactor, clock)
        self._secret = settings.secret.encode() if settings.secret else await stored_secret(store)
        self._sealer = Sealer(self._secret, clock)
        self._fingerprints = Fingerprints(self._secret)
        self._relay = Relay(store, clock)
        self.routes += activity_routes(store, clock)

    async def _open_identity(self) -> None:
        self.keys = Keys(self._store, self._clock, self._background)
        self.authenticator = Authenticator(self.keys, self._fingerprints, self._store, self._clock)
        self._stack.push_async_callback(self.authenticator.close)
        await self.authenticator.configure(self.settings)
        self._revocations = Revocations(self.authenticator, self.keys, self._clock)
        self._open_requests = OpenRequests(
            self.authenticator, self._revocations, self._clock, self._background
        )
        self._signer = IdentitySigner(self._secret, self.settings.server.base_url, self._clock)
        self.routes += auth_routes(self.keys)

    def _open_telemetry(self) -> None:
        if self.settings.activity.stdout:
            lines = EventLines()
            self._stack.push_async_callback(lines.close)
            self._recorder.observers.append(lines.observe)
        self._traced: Traced = untraced
        if any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT")):
            try:
                from gateway.telemetry.tracing import Tracing
            except ImportError:
                log.warning('no traces are sent; that needs an extra: pip install ".[otel]"')
                return
            tracing = Tracing(self.settings.server.name, self._redactor)
            self._stack.push_async_callback(tracing.close)
            self._traced = tracing.around

    def _open_upstreams(self) -> None:
        settings = self.settings
        shared = Shared(
            gateway_info=self._info,
            max_tool_name=settings.server.max_tool_name,
            response_bytes=settings.limits.response_bytes,
            list_ttl=settings.list_cache.ttl_ms / 1000,
            session_timeout=settings.sessions.timeout,
            announce=self._changes.announce,
            signer=self._signer,
            fingerprints=self._fingerprints,
            on_tools_fetched=self._changes.tools_changed,
            store=self._store,
            relay=self._relay,
            clock=self._clock,
            traced=self._traced,
        )
        self._roster = Roster(self.catalog, self._changes, shared)
        self._stack.push_async_callback(self._roster.close)
        self._roster.use(settings.upstreams)
        self._stack.push_async_callback(self._relay.close)
        self.routes += upstream_routes(self.catalog, self.policy, self._redactor)

    async def _open_memory(self) -> None:
        settings, embedder = self.settings.memory, None
        if not settings.enabled:
            return
        if settings.embeddings is not None:
            try:
                from gateway.search.embeddings import Embedder
            except ImportError:
                raise ConfigError('memory.embeddings needs an extra: pip install ".[semantic]"') from None
            embedder = await asyncio.to_thread(Embedder, settings.embeddings.model)
        records = entries.Entries(self._store, self._clock)
        search = Search(records, embedder, self._store, self._clock)
        self._stack.push_async_callback(search.close)
        self._stack.callback(await search.open())
        memories = Memories(settings, records, search, self._clock)
        self._add_tools(own := tools.memory_tools(memories))
        self._guidance.append(lambda caller: tools.GUIDANCE if self.catalog.offers(own[0], caller) else None)
        self.routes += memory_routes(memories, self._clock)

    async def _open_approvals(self) -> None:
        settings, store, clock = self.settings, self._store, self._clock
        self._feed, self._trust = Feed(store), TrustBook(store, clock)
        self._stack.callback(await self._feed.open())
        endings = Endings(settings.approvals, self._confidential, self._sealer, store, clock)
        ledger = self._ledger = Ledger(
            settings.approvals, settings.activity.retention, endings, store, self._feed, clock
        )
        ledger.observers.append(self._trust.observe)
        self._checks = ApprovalChecks(self.catalog, self.policy, self._revocations, clock)
        voiding = Voiding(ledger, self._checks.while_open)
        self._sweep_after(partial(bind_destinations, ledger, self._trust, self.catalog.destination_of), [])
        # Two sweeps, so that a slow server delays no revocation. A reload counts as a change to credentials.
        self._sweep_after(partial(voiding.sweep, "local"), self.authenticator.on_change)
        self._sweep_after(partial(voiding.sweep, "tools"), self._changes.on_tools_changed)
        runner = self._runner = Runner(ledger, voiding, self._recorder, self._relay, clock, self._calls)
        ledger.observers.append(runner.observe)
        ledger.on_commit = self._recorder.committed
        self._desk = Desk(
            ledger, runner, voiding, self._trust, self._feed, self.keys, settings.server.base_url, clock
        )
        self._due_decisions = DueJobs(store, QUEUE, runner.check, clock, lease=RUN_CHECK_SECONDS, at_once=64)
        self._stack.push_async_callback(self._due_decisions.close)
        self._guidance.append(lambda caller: GUIDANCE if self.policy.can_hold(caller) else None)
        self._add_tools(approval_tools(self._desk, ledger, self.policy))
        self.routes += approval_routes(ledger, voiding, self._trust, self.policy, clock)

    async def _open_webhooks(self) -> None:
        settings, store, clock = self.settings.webhooks, self._store, self._clock
        sealers = [Sealer(secret, clock) for secret in (self._secret, await earlier_secret(store)) if secret]
        handlers = self._handlers = Handlers(settings, sealers, store, self._relay, clock)
        await handlers.refresh()
        handlers.on_change.append(partial(self._changes.list_changed, "tools"))
        triggers = self._triggers = Triggers(handlers, self.settings.activity.retention, store, clock)
        sender, base_url = Sender(settings, self._redactor, clock), self.settings.server.base_url
        self._dispatcher = Dispatcher(settings, handlers, triggers, sender, base_url, store, clock)
        self._stack.push_async_callback(self._dispatcher.close)
        sources = Sources(
            handlers, triggers, self._ledger, self._checks.while_open, self._fingerprints, self._recorder
        )
        self._ledger.observers.append(sources.of_decision)
        self._recorder.consequences = sources.of_call
        routes = handler_routes(handlers, settings.networks(), resolve_name)
        routes += trigger_routes(triggers, handlers, self._trust, clock)
        self._add_tools([sources.tool(), *webhook_tools(Api(routes), handlers)])
        self.routes += routes

    def _open_pipeline(self) -> None:
        catalog, policy, store, clock = self.catalog, self.policy, self._store, self._clock
        resources = ResourceRoutes(catalog, store, clock)
        self._tasks = Tasks(
            catalog, resources, store, clock, partial(decision_task, self._desk, self._ledger)
        )
        invoker = Invoker(self._sealer, self._tasks, resources)
        self._tool_calls = ToolCalls(
            catalog,
            policy,
            RateLimits(store, clock),
            self._desk,
            self._checks,
            self._revocations,
            invoker,
            self._recorder,
        )
        self._runner.prepare = self._tool_calls.prepare_approved
        self._instructions = Instructions(self._guidance, self.settings.instructions)
        self._router = Router(
            catalog,
            policy,
            self._tool_calls,
            invoker,
            resources,
            self._tasks,
            self._instructions,
            self._traced,
        )

    def _open_site(self) -> None:
        settings, router, relay, clock = self.settings, self._router, self._relay, self._clock
        subscriptions = Subscriptions(router, self._changes, self._feed, clock)
        watches = SessionWatches(router)
        sessions = self._sessions = Sessions(
            settings.sessions,
            self._store,
            self._changes,
            watches,
            router.end_session,
            relay,
            clock,
            self._background,
        )
        methods = LegacyMethods(
            router, sessions, watches, LegacyTasks(router, self._tasks, clock), relay, self._info
        )
        throttle = Throttle(settings.limits, clock)
        endpoint = Endpoint(
            settings.limits,
            self.catalog.upstreams,
            throttle,
            ModernFrontend(router, subscriptions, self._info, clock),
            LegacyFrontend(
                settings, sessions, methods, throttle, self._open_requests, self._feed, clock, self._calls
            ),
            self._tool_calls,
        )

        async def end_streams(_site: web.Application) -> None:
            self._feed.stop()
            subscriptions.stop()
            sessions.hang_up()

        door = Door(self.authenticator, self._open_requests)
        others = [
            *well_known_routes(settings.server.base_url, self.authenticator, self._signer.jwks),
            openapi_route(self.routes, settings.server.base_url),
            self._metrics_route(door),
            *self._console_routes(throttle),
        ]
        self.site = build_site(settings, endpoint, self.routes, others, door, throttle, self._check_ready)
        self.site.on_shutdown.append(end_streams)

    def _stop_withdrawn_work(self) -> None:
        """Beside open requests and decisions, this is all that a credential can leave running."""
        for stop in (
            self._runner.stop_all,
            self._roster.cancel_parked,
            self._tasks.cancel_all,
            self._sessions.stop_watches,
        ):
            self._sweep_after(partial(stop, self._revocations.is_withdrawn), self.authenticator.on_change)

    def _sweep_after(self, sweep: Callable[[], Awaitable[None]], listeners: list[Callable[[], None]]) -> None:
        self._sweepers.append(sweeper := Sweeper(sweep, self._clock))
        listeners.append(sweeper.request)

    def _metrics_route(self, door: Door) -> web.RouteDef:
        decisions, triggers = self._ledger.cases, self._triggers.records
        counts = {
            ("mcp_gateway_pending_decisions", "Calls that wait for a person."): partial(
                decisions.count, index("pending_approval", None)
            ),
            ("mcp_gateway_webhook_backlog", "Triggers still to be delivered."): partial(
                triggers.count, index("pending", None)
            ),
            ("mcp_gateway_webhook_dead_letters", "Dead triggers."): partial(
                triggers.count, index("dead", None)
            ),
        }
        metrics = Metrics(self.catalog.upstreams, counts)
        self._recorder.observers.append(metrics.observe)
        return metrics.route(door, public=self.settings.server.metrics == "public")

    def _console_routes(self, throttle: Throttle) -> list[web.RouteDef]:
        browser, clock = Browser(self.settings.server.base_url), self._clock
        sessions = ConsoleSessions(self.authenticator, self._store, clock)
        console = Console(browser, sessions, Api(self.routes), self._feed, throttle, clock)
        return console.routes(SignIn(browser, sessions, self.authenticator, self._sealer, clock))

    def _add_tools(self, added: list[BuiltinTool]) -> None:
        self.catalog.add_builtins(added)
        for tool in added:
            if tool.recorded is not None:
                self._recorder.keep_only(tool.name, tool.recorded)
                self._confidential.add(tool.name)

    async def _check_ready(self) -> None:
        await self._store.ping()
        if self._journal.failing:
            raise StoreError("activity cannot be written")

    async def _warn_of_policy(self) -> None:
        rulebook = self.policy.rulebook
        for rule, reason in rulebook.warnings():
            log.warning("a condition may not mean what it seems to", rule=rule, reason=reason)
        for rule, glob in (
            await self.catalog.idle_globs(rulebook) if rulebook.rules or rulebook.limits else ()
        ):
            log.warning("a glob matches no tool; rules use <upstream>__<original name>", rule=rule, glob=glob)

    async def _keep_house(self) -> None:
        retention = self.settings.activity.retention
        while True:
            try:
                await self._store.trim(events.LOG, before=self._clock.now() - retention)
                await self._store.trim(
                    entries.CHANGES, before=self._clock.now() - entries.CHANGES_KEPT_SECONDS
                )
                await self._store.sweep()
            except StoreError as error:
                log.warning("cannot remove expired data", reason=str(error))
            await self._clock.sleep(min(HOUSEKEEPING_SECONDS, max(retention / 2, 1)))
