"""Approvals in Slack, if that is configured."""

from functools import partial
from importlib.util import find_spec

from gateway.approvals.store import Observer
from gateway.console.browser import PATH
from gateway.features.activity import ActivityFeature
from gateway.features.approvals import ApprovalsFeature
from gateway.features.auth import AuthFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.oauth import OAuthFeature
from gateway.settings.document import ConfigError
from gateway.settings.model import Settings
from gateway.slack.links import Links
from gateway.slack.queue import OUTDATED, QUEUE, note_change
from gateway.slack.routes import link_routes
from gateway.store.due import DueJobs
from gateway.telemetry.metrics import Gauge

CLOSE_SECONDS = 2.0


def require_slack_sdk(settings: Settings) -> None:
    if settings.slack is not None and find_spec("slack_sdk") is None:
        raise ConfigError('slack needs an extra: pip install ".[slack]"')


def slack_observers(core: Core) -> list[Observer]:
    return [partial(note_change, core.settings.slack, core.clock)] if core.settings.slack else []


async def open_slack(
    core: Core, auth: AuthFeature, oauth: OAuthFeature, activity: ActivityFeature, approvals: ApprovalsFeature
) -> Feature:
    if (settings := core.settings.slack) is None:
        return Feature()
    from gateway.slack.api import SlackApi
    from gateway.slack.interactions import Interactions
    from gateway.slack.outbox import LEASE_SECONDS, Outbox
    from gateway.slack.signed_requests import interactions_route
    from gateway.slack.socket_mode import SocketMode

    store, clock, directory, redact = core.store, core.clock, auth.directory, activity.recorder.redacted
    api = SlackApi(settings, core.proxies, clock)
    core.stack.push_async_callback(api.close)
    links = Links(
        directory,
        auth.revocations,
        oauth.provider_tokens,
        core.audit,
        f"{core.settings.server.base_url}{PATH}/slack",
        store,
        clock,
    )
    outbox = Outbox(
        settings, api, approvals.decisions, links, directory.identities, redact, core.redactor, store, clock
    )
    due = DueJobs(store, QUEUE, outbox.serve, clock, lease=LEASE_SECONDS, at_once=4)
    core.stack.push_async_callback(due.close, CLOSE_SECONDS)
    interactions = Interactions(
        api, links, approvals.decisions, approvals.voting, redact, store, clock, core.calls
    )
    backlog = partial(store.count, OUTDATED, "all")
    feature = Feature(
        console_routes=link_routes(links),
        gauges=[Gauge("mcp_gateway_slack_backlog", "Slack messages still to be posted or updated.", backlog)],
        on_start=[due.start],
    )
    if settings.signing_secret is not None:
        feature.http_routes.append(interactions_route(settings.signing_secret, interactions, clock))
    if settings.app_token is not None:
        socket = SocketMode(settings.app_token, api, interactions, clock)
        feature.jobs.append(socket.run)
        feature.on_drain.append(socket.stop)
    return feature
