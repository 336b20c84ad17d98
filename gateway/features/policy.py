"""The rules, and the rate limits."""

from dataclasses import dataclass

from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.pipeline.call import OptionalStep, Step
from gateway.pipeline.request_state import RequestStates
from gateway.pipeline.steps.policy import judge
from gateway.pipeline.steps.rate_limit import rate_limit
from gateway.policy.current import CurrentPolicy
from gateway.policy.rate_limits import RateLimits
from gateway.policy.rulebook import Rulebook


@dataclass(kw_only=True)
class PolicyFeature(Feature):
    rate_limit: OptionalStep
    judge: Step
    current: CurrentPolicy


async def open_policy(core: Core, rulebook: Rulebook) -> PolicyFeature:
    return PolicyFeature(
        rate_limit=rate_limit(RateLimits(core.store, core.clock), RequestStates(core.sealer)),
        judge=judge,
        current=CurrentPolicy(rulebook, core.settings.auth.anonymous),
    )
