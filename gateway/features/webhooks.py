"""Handlers, their triggers, and the actions that they carry out."""

from dataclasses import dataclass
from functools import partial

from gateway.activity.recorder import Consequences, Recorder
from gateway.api.routes import Api
from gateway.approvals.proposals import FindDelivery
from gateway.approvals.store import Observer
from gateway.approvals.trust import TrustStore
from gateway.base.sealing import Sealer
from gateway.base.signals import Signal
from gateway.catalog.pins import changes
from gateway.features.auth import AuthFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.outbound.addresses import resolve_name
from gateway.store.due import DueJobs
from gateway.store.reconciler import Reconciler
from gateway.store.secret import earlier_secret
from gateway.store.table import index
from gateway.telemetry.metrics import Gauge
from gateway.webhooks.actions import Actions
from gateway.webhooks.backlog import Backlog
from gateway.webhooks.dispatcher import Dispatcher
from gateway.webhooks.events import call_triggers, change_triggers, decision_triggers
from gateway.webhooks.handler_routes import handler_routes
from gateway.webhooks.handlers import Handlers
from gateway.webhooks.replays import QUEUE, Replays
from gateway.webhooks.sender import Sender
from gateway.webhooks.tools import webhook_tools
from gateway.webhooks.trigger_routes import trigger_routes
from gateway.webhooks.triggers import Triggers
from gateway.webhooks.upgrade import add_users


@dataclass(kw_only=True)
class WebhooksFeature(Feature):
    triggers: Triggers
    tools_changed: Signal[[]]
    on_call: Consequences
    on_tool_change: changes.Consequences
    find_delivery: FindDelivery

    def on_decision(self, recorder: Recorder) -> Observer:
        return partial(decision_triggers, self.triggers, recorder)


async def open_webhooks(core: Core, auth: AuthFeature) -> WebhooksFeature:
    settings, store, clock = core.settings.webhooks, core.store, core.clock
    sealers = [Sealer(secret, clock) for secret in (core.secret, await earlier_secret(store)) if secret]
    handlers = Handlers(settings, sealers, auth.directory.people, core.audit, store, core.relay, clock)
    await handlers.refresh()
    identities, retention = auth.directory.identities, core.settings.activity.retention
    triggers = Triggers(handlers, retention, store, clock)
    backlog = Backlog(settings.max_backlog, retention, store, clock)
    replays = Replays(len(settings.retry_schedule), handlers, triggers, store, clock)
    due_replays = DueJobs(store, QUEUE, replays.send_backlog, clock, lease=60, at_once=4)
    core.stack.push_async_callback(due_replays.close)
    sender = Sender(settings, core.proxies, resolve_name, core.redactor, clock)
    dispatcher = Dispatcher(
        settings, handlers, triggers, backlog, sender, core.settings.server.base_url, store, clock
    )
    core.stack.push_async_callback(dispatcher.close)
    routes = [
        *handler_routes(handlers, triggers, backlog, replays, identities, settings.networks(), resolve_name),
        *trigger_routes(triggers, handlers, replays, TrustStore(core.audit, store, clock), clock),
    ]
    count, actions = triggers.records.count, Actions(handlers, triggers, identities, core.fingerprints)
    return WebhooksFeature(
        routes=routes,
        tools=[actions.tool(), *webhook_tools(Api(routes), handlers)],
        gauges=[
            Gauge(
                "mcp_gateway_webhook_backlog",
                "Triggers still to be delivered.",
                partial(count, index("pending")),
            ),
            Gauge("mcp_gateway_webhook_dead_letters", "Dead triggers.", partial(count, index("dead"))),
        ],
        jobs=[
            handlers.refresh_forever,
            Reconciler(handlers.check_owners, clock, auth.authenticator.changes).run,
            Reconciler(partial(add_users, triggers, identities, store), clock).run,
        ],
        on_reload=[
            lambda new: sender.declare(new.webhooks.handlers),
            lambda new: handlers.declare(new.webhooks.handlers),
        ],
        on_start=[dispatcher.start, due_replays.start],
        triggers=triggers,
        tools_changed=handlers.changed,
        on_tool_change=partial(change_triggers, triggers),
        on_call=partial(call_triggers, triggers, handlers),
        find_delivery=actions.delivery_of,
    )
