"""The gateway: its features, each built from earlier ones, and the steps of a `tools/call`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.features.activity import open_activity
from gateway.features.approvals import open_approvals
from gateway.features.auth import open_auth
from gateway.features.connections import open_accounts, open_connections
from gateway.features.core import open_core
from gateway.features.embeddings import load_embedder
from gateway.features.feature import Features
from gateway.features.frontend import open_frontend
from gateway.features.gateway import Gateway, read_files
from gateway.features.memory import open_memory
from gateway.features.oauth import open_oauth
from gateway.features.operators import open_operators
from gateway.features.pins import open_pins
from gateway.features.policy import open_policy
from gateway.features.router import open_router
from gateway.features.slack import open_slack, require_slack_sdk, slack_observers
from gateway.features.telemetry import open_telemetry
from gateway.features.upstreams import open_upstreams
from gateway.features.webhooks import open_webhooks
from gateway.pipeline.call import Steps
from gateway.settings.model import Settings


@asynccontextmanager
async def assemble(settings: Settings, clock: Clock, redactor: Redactor) -> AsyncIterator[Gateway]:
    rulebook = read_files(settings)  # first, so that a start that fails on one has not migrated the store
    require_slack_sdk(settings)
    async with AsyncExitStack() as stack:
        features = Features()
        add = features.add
        core = await add(open_core(settings, clock, redactor, stack))
        auth = await add(open_auth(core))
        oauth = await add(open_oauth(core, auth))
        telemetry = await add(open_telemetry(core))
        policy = await add(open_policy(core, rulebook))
        accounts = await add(open_accounts(core, auth))
        embedder = await load_embedder(settings)

        # A feature with tools goes here, ahead of those that record and hold their calls.
        await add(open_memory(core, policy, embedder))
        webhooks = await add(open_webhooks(core, auth))
        pins = await add(open_pins(core, telemetry, [webhooks.on_tool_change]))
        # Whatever comes back passes these, from any tool, prompt or resource.
        filters = [policy.guard_results, policy.label]
        upstreams = await add(open_upstreams(core, auth, accounts, policy, pins, telemetry, filters=filters))
        webhooks.tools_changed.connect(upstreams.changes.builtins_changed)
        connections = await add(open_connections(core, auth, policy, accounts, upstreams.registry))
        tools = features.close_tools()
        activity = await add(open_activity(core, tools, telemetry.observers, [webhooks.on_call]))

        # Direct calls, approved calls and approved proposals all end in these steps.
        execute: Steps = [
            auth.still_authorized,
            policy.budget,
            upstreams.invoke,
        ]
        on_decision = [webhooks.on_decision(activity.recorder), *slack_observers(core)]
        approvals = await add(
            open_approvals(
                core, auth, policy, upstreams, activity, tools, execute, on_decision, webhooks.find_delivery
            )
        )
        await add(open_slack(core, auth, oauth, activity, approvals))
        # A client's call takes these first.
        admit: Steps = [
            approvals.resume,
            policy.circumstances,
            policy.rate_limit,
            policy.guard_arguments,
            policy.shadow,
            policy.judge,
            approvals.hold,
        ]

        mcp = await add(
            open_router(
                core,
                auth,
                policy,
                upstreams,
                connections,
                activity,
                approvals,
                embedder,
                features,
                admit,
                execute,
            )
        )
        await add(open_frontend(core, auth, upstreams, approvals, mcp))
        await add(open_operators(core, auth, oauth, upstreams, connections, approvals, telemetry, features))

        gateway = Gateway(core, auth, policy, mcp, connections, features)
        await gateway.start()
        yield gateway
