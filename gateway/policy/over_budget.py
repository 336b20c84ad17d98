"""What becomes of a call that is over a budget. There is no I/O here."""

from collections.abc import Sequence
from datetime import UTC

from msgspec.structs import replace

from gateway.policy.budgets import Quote
from gateway.policy.plan import Plan
from gateway.policy.verdict import Verdict, combined
from gateway.protocol.errors import Refusal


class OverBudget(Refusal):
    def __init__(self, plan: Plan, quotes: Sequence[Quote]) -> None:
        """`quotes` are for the plan's budgets, and at least one is over."""
        denying = denying_quotes(plan, quotes)
        self.quotes, self.can_be_approved = quotes, not denying
        quote = (denying or [each for each in quotes if each.over])[0]
        if quote.cost is None:
            advice = "It did not run. If the arguments were mistaken, correct them; otherwise tell the user."
        else:
            advice = "It did not run. Tell the user, and do not split the call or seek another route."
        details = {name: getattr(quote, name) for name in ("budget", "cost", "limit", "left", "renews_at")}
        super().__init__("over_budget", worded(quote), advice, **details)


def denying_quotes(plan: Plan, quotes: Sequence[Quote]) -> list[Quote]:
    """Those that are over, and that nobody can approve."""
    approvable = approvable_budgets(plan)
    return [quote for quote in quotes if quote.over and quote.budget not in approvable]


def approvable_budgets(plan: Plan) -> set[str]:
    return {budget.name for budget in plan.budgets if budget.over == "approve" and not plan.anonymous}


def with_budgets(verdict: Verdict, plan: Plan, quotes: Sequence[Quote]) -> Verdict:
    """The verdict with the terms of each budget that holds the call. Going over one earns no trust."""
    over = {quote.budget: quote for quote in quotes if quote.over}
    for budget in plan.budgets:
        if budget.name in over and budget.over == "approve":
            rule = replace(budget.as_rule(), reason=f"{worded(over[budget.name])}.")
            verdict = combined(verdict, Verdict("approve", rule))
    return verdict


def worded(quote: Quote) -> str:
    renews = f"{quote.renews_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if quote.renews_at else None
    balance = f"{quote.left:f} of {quote.limit:f} left" + (f", and renews at {renews}" if renews else "")
    if quote.cost is None:
        return (
            f"The cost of this call cannot be used ({quote.unevaluated}), so it counts as over the budget "
            f"'{quote.budget}', which has {balance}"
        )
    return f"This call costs {quote.cost:f}, and the budget '{quote.budget}' has {balance}"
