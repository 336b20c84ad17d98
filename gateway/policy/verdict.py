"""What policy makes of one call, and how two such verdicts become one."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.policy.model import HOLDING, Effect, Rule
from gateway.protocol.errors import Refusal

_STRICTNESS = ("allow", "confirm", "approve", "deny")


class Verdict(Struct, frozen=True):
    effect: Effect
    rule: Rule | None = None  # None: the default
    unevaluated: str | None = None  # why its condition could not be evaluated, if that is why it matched
    # For a denial: an earlier `allow` rule that could not be evaluated, and why.
    passed_over: tuple[str, str] | None = None
    parts: tuple["Verdict", ...] = ()  # if several hold the call: each, since the terms of all must be met

    @property
    def holds(self) -> bool:
        return self.effect in HOLDING

    @property
    def doubt(self) -> str | None:
        """Set if a condition that could not be evaluated is what led to it."""
        cause = (self.rule.name, self.unevaluated) if self.rule and self.unevaluated else self.passed_over
        return cause and f"The policy rule '{cause[0]}' could not read the arguments ({cause[1]})"


def stricter(of_agent: Verdict, of_person: Verdict) -> Verdict:
    """A personal agent may do only what the rules allow both it and its person."""
    if of_agent == of_person:
        return of_agent
    if not (_is_plain_approval(of_agent) and _is_plain_approval(of_person)):
        return combined(of_agent, of_person)
    assert of_agent.rule is not None and of_person.rule is not None
    doubt = of_agent.unevaluated or of_person.unevaluated
    return Verdict("approve", _with_terms_of(of_person.rule, of_agent.rule), doubt)


def _is_plain_approval(verdict: Verdict) -> bool:
    is_approval = verdict.effect == "approve" and not verdict.parts
    return is_approval and verdict.rule is not None and not verdict.rule.tightens


def combined(first: Verdict, second: Verdict) -> Verdict:
    """Neither loosens the other. A call that both hold has the first one's name, and earns no trust."""
    strictest = max(first, second, key=lambda verdict: _STRICTNESS.index(verdict.effect))
    if not (first.holds and second.holds):
        return strictest
    assert first.rule is not None and second.rule is not None
    if first.rule is second.rule and not (first.parts or second.parts):
        return first if first.unevaluated else second
    reason = " ".join(dict.fromkeys(filter(None, (first.rule.reason, second.rule.reason))))
    rule = replace(first.rule, reason=reason or None, earn_trust=None)
    parts = (first.parts or (first,)) + (second.parts or (second,))
    return Verdict(strictest.effect, rule, first.unevaluated or second.unevaluated, parts=parts)


def _with_terms_of(other: Rule, rule: Rule) -> Rule:
    """If the two name different approvers, the other's decide. No trust is earned, unless it has all of
    the other's terms already."""
    if rule is other:
        return rule
    shared = tuple(group for group in rule.approvers if group in other.approvers)
    both = replace(
        rule,
        approvers=shared or other.approvers or rule.approvers,
        quorum=max(rule.quorum, other.quorum),
        owner_may_approve=rule.owner_may_approve and other.owner_may_approve,
    )
    if both == rule and rule.earn_trust == other.earn_trust:
        return rule
    channel = rule.channel if both.approvers == rule.approvers else other.channel
    return replace(both, earn_trust=None, channel=channel)


def denial(verdict: Verdict) -> Refusal:
    """A condition that could not be evaluated comes first: the rule's own reason may well not apply."""
    rule = verdict.rule
    details: dict[str, Any] = {"rule": rule.name} if rule else {}
    if verdict.doubt:
        advice = "It did not run. If the arguments were mistaken, correct them; otherwise tell the user."
        return Refusal("denied", f"{verdict.doubt}, so the call is denied", advice, **details)
    if rule is None:
        return Refusal("denied", "No rule of the gateway's policy allows this call")
    cause = f"The policy rule '{rule.name}' denies this call"
    if rule.effect in HOLDING:
        cause = "This call needs a person's approval, which a caller without a credential cannot ask for"
    return Refusal("denied", cause + (f": {rule.reason.rstrip('. ')}" if rule.reason else ""), **details)
