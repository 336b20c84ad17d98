"""All that policy files say: rules, rate limits, guards, labels and budgets."""

from dataclasses import dataclass

from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.guards.inspector import Inspector
from gateway.guards.service import ScanningServices
from gateway.guards.workers import Workers
from gateway.pipeline.call import OptionalStep, Step
from gateway.pipeline.content import ContentFilter
from gateway.pipeline.filters.guards import GuardFilter
from gateway.pipeline.filters.labels import LabelFilter
from gateway.pipeline.request_state import RequestStates
from gateway.pipeline.steps.budget import PaidRounds, budget
from gateway.pipeline.steps.circumstances import circumstances
from gateway.pipeline.steps.guard_arguments import guard_arguments
from gateway.pipeline.steps.policy import judge
from gateway.pipeline.steps.rate_limit import rate_limit
from gateway.pipeline.steps.shadow import shadow
from gateway.policy.budgets import Budgets
from gateway.policy.current import CurrentPolicy
from gateway.policy.labels import Labels
from gateway.policy.rate_limits import RateLimits
from gateway.policy.routes import budget_routes, label_routes
from gateway.policy.rulebook import Rulebook


@dataclass(kw_only=True)
class PolicyFeature(Feature):
    circumstances: OptionalStep
    rate_limit: OptionalStep
    guard_arguments: OptionalStep
    shadow: OptionalStep
    judge: Step
    budget: OptionalStep
    guard_results: ContentFilter
    label: ContentFilter
    current: CurrentPolicy
    inspector: Inspector
    labels: Labels
    budgets: Budgets


async def open_policy(core: Core, rulebook: Rulebook) -> PolicyFeature:
    store, clock = core.store, core.clock
    core.redactor.learn(rulebook.secrets())
    current = CurrentPolicy(rulebook, core.settings.auth.anonymous)
    services = ScanningServices(core.proxies, clock, core.background)
    core.stack.push_async_callback(services.close)
    workers = Workers(clock)
    core.stack.push_async_callback(workers.close)
    inspector = Inspector(services, workers)
    labels, budgets = Labels(current, store, clock, core.calls), Budgets(store, clock, core.calls)
    states = RequestStates(core.sealer)
    shows_arguments = core.settings.activity.arguments != "none"
    return PolicyFeature(
        routes=[*label_routes(labels, core.audit, store, clock), *budget_routes(budgets, current)],
        circumstances=circumstances(labels, states),
        rate_limit=rate_limit(RateLimits(store, clock), states),
        guard_arguments=guard_arguments(inspector),
        shadow=shadow,
        judge=judge,
        budget=budget(budgets, PaidRounds(store, clock)),
        guard_results=GuardFilter(current, inspector),
        label=LabelFilter(current, labels, core.redactor, clock, shows_arguments=shows_arguments),
        current=current,
        inspector=inspector,
        labels=labels,
        budgets=budgets,
    )
