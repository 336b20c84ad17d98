"""Holds a call for a person's decision, and then runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.approvals import steps
from gateway.approvals.checks import ApprovalChecks
from gateway.approvals.confirm_requests import ConfirmRequests
from gateway.approvals.executions import record_ending
from gateway.approvals.feed import DecisionFeed
from gateway.approvals.proposals import FindDelivery, Proposals
from gateway.approvals.receipts import GUIDANCE
from gateway.approvals.reminders import Reminders
from gateway.approvals.results import ResultStore
from gateway.approvals.routes import decision_routes, trust_routes
from gateway.approvals.runner import Runner
from gateway.approvals.service import Approvals
from gateway.approvals.store import QUEUE, RUN_CHECK_SECONDS, DecisionStore, Observer
from gateway.approvals.tools import approval_tools, decision_task
from gateway.approvals.trust import TrustStore
from gateway.approvals.trust_checks import TrustChecks
from gateway.approvals.upgrade import complete_records
from gateway.approvals.voiding import Voiding
from gateway.approvals.voting import Voting
from gateway.approvals.waiting import Waiting
from gateway.catalog.builtin import BuiltinTool, BuiltinTools
from gateway.catalog.upstream_tool import UpstreamTools
from gateway.features.activity import ActivityFeature
from gateway.features.auth import AuthFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.policy import PolicyFeature
from gateway.features.upstreams import UpstreamsFeature
from gateway.pipeline.call import OptionalStep, Step, Steps
from gateway.pipeline.chain import Pipeline
from gateway.pipeline.task_methods import OwnTasks
from gateway.protocol.call import Handler
from gateway.store.due import DueJobs
from gateway.store.reconciler import Reconciler
from gateway.store.table import index
from gateway.telemetry.metrics import Gauge


@dataclass(kw_only=True)
class ApprovalsFeature(Feature):
    remind: Callable[[Handler], Handler]
    resume: Step
    hold: OptionalStep
    feed: DecisionFeed
    decisions: DecisionStore
    voting: Voting
    as_task: OwnTasks


async def open_approvals(
    core: Core,
    auth: AuthFeature,
    policy: PolicyFeature,
    upstreams: UpstreamsFeature,
    activity: ActivityFeature,
    tools: Sequence[BuiltinTool],
    execute_steps: Steps,
    observers: Sequence[Observer],
    find_delivery: FindDelivery,
) -> ApprovalsFeature:
    """`tools` are the built-in ones that a rule can hold."""
    settings, store, clock = core.settings, core.store, core.clock
    recorder, execute = activity.recorder, Pipeline(execute_steps)
    feed, trust = DecisionFeed(settings.approvals, store), TrustStore(core.audit, store, clock)
    core.stack.callback(await feed.open())
    confidential = {tool.name for tool in tools if tool.governed and tool.recorded is not None}
    results = ResultStore(settings.approvals, confidential, core.sealer, store, clock)
    decisions = DecisionStore(
        settings.approvals,
        settings.activity.retention,
        results,
        store,
        feed,
        clock,
        record_ending=partial(record_ending, recorder),
        observers=[trust.observe, *observers],
        on_commit=recorder.committed,
    )
    builtins, upstream_tools = BuiltinTools(tools), UpstreamTools(upstreams.registry)
    checks = ApprovalChecks(
        builtins,
        upstream_tools,
        upstreams.content,
        policy.current,
        policy.labels,
        policy.budgets,
        policy.inspector,
        auth.revocations,
        clock,
    )
    voiding = Voiding(decisions, checks.while_open)
    voting = Voting(decisions, voiding, Proposals(checks, execute, results, recorder), core.audit, clock)
    runner = Runner(
        decisions, voiding, checks, execute, recorder, core.relay, clock, core.calls, core.in_flight
    )
    waiting, reminders = Waiting(decisions, feed, store, clock), Reminders(decisions, feed, clock)
    core.stack.enter_context(feed.listening(reminders.notice))
    approvals = Approvals(
        decisions,
        runner,
        voiding,
        trust,
        waiting,
        ConfirmRequests(settings.approvals, waiting, clock),
        auth.directory.keys,
        upstreams.content,
        policy.labels,
        settings.server.base_url,
        clock,
    )
    due = DueJobs(store, QUEUE, runner.check, clock, lease=RUN_CHECK_SECONDS, at_once=64)
    core.stack.push_async_callback(due.close)
    pending = partial(decisions.records.count, index("pending_approval"))
    upgrade = partial(
        complete_records, decisions, trust, auth.directory.identities, upstream_tools.destination_of
    )
    return ApprovalsFeature(
        routes=[
            *decision_routes(
                decisions,
                voiding,
                voting,
                activity.find_event,
                find_delivery,
                lambda quotes: policy.budgets.as_of_now(quotes, policy.current.rulebook.budgets),
            ),
            *trust_routes(trust, TrustChecks(trust, builtins, upstream_tools, policy.current, store), clock),
        ],
        tools=approval_tools(approvals, decisions, policy.current),
        instructions=[lambda caller: GUIDANCE if policy.current.can_hold(caller) else None],
        gauges=[Gauge("mcp_gateway_pending_decisions", "Calls that wait for a person.", pending)],
        jobs=[
            Reconciler(upgrade, clock).run,
            Reconciler(reminders.load, clock).run,
            # Two sweeps, so that a slow server delays no revocation. A reload changes credentials too.
            Reconciler(partial(voiding.sweep, "local"), clock, auth.authenticator.changes).run,
            Reconciler(partial(voiding.sweep, "tools"), clock, upstreams.changes.tools_changed).run,
            Reconciler(decisions.end_those_of_earlier_epochs, clock, core.rollbacks.noticed).run,
            auth.on_withdrawal(runner.stop_all),
        ],
        on_start=[due.start],
        on_drain=[feed.stop],
        remind=reminders.around,
        resume=steps.resume(approvals),
        hold=steps.hold(approvals, policy.labels, policy.budgets),
        feed=feed,
        decisions=decisions,
        voting=voting,
        as_task=partial(decision_task, approvals, decisions),
    )
