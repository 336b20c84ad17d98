"""What is valid in a policy, but is unlikely to be what its author meant."""

from collections.abc import Collection, Iterator
from itertools import combinations

from gateway.policy.conditions import Expression, compiled, compiled_cost
from gateway.policy.globs import includes, matches_any, may_reach
from gateway.policy.guard_model import Guard
from gateway.policy.model import Budget, Rule
from gateway.policy.rulebook import Rulebook


def likely_mistakes(rulebook: Rulebook) -> Iterator[tuple[str, str]]:
    """Where each is, and the remedy."""
    added = {rule.add for rule in rulebook.label_rules}
    for place, expression in _expressions(rulebook):
        if expression.warning:
            yield place, expression.warning
        for label in sorted(expression.label_names - added):
            yield place, f"no entry of `labels` adds '{label}'"
    yield from _unreachable(rulebook)
    for cutting, later in combinations(rulebook.guards, 2):
        masks = later.action == "mask" and (later.find or later.patterns)
        if cutting.max_bytes and masks and _overlap(cutting.tools, later.tools):
            yield (
                cutting.name,
                f"a cut may leave half of what '{later.name}' would mask; put that guard first",
            )


def _unreachable(rulebook: Rulebook) -> Iterator[tuple[str, str]]:
    deciding: list[Rule] = []  # each call that they match, whoever makes it and with whatever arguments
    for rule in rulebook.all_rules:
        if earlier := next((each for each in deciding if _takes_every_call(each, rule)), None):
            yield (
                rule.name,
                f"'{earlier.name}' is tried first, and matches every call that this rule does",
            )
        elif rule.when is None and rule.mode != "shadow" and not rule.tightens:
            deciding.append(rule)


def _takes_every_call(rule: Rule, of: Rule) -> bool:
    """A URI that an allow rule seems to match may be read otherwise, so only `*` is certain there."""
    names = (rule.tools, of.tools), (rule.prompts, of.prompts)
    return ("*" in rule.resources or not of.resources) and all(
        any(includes(wider, glob) for wider in own) for own, others in names for glob in others
    )


def _overlap(some: tuple[str, ...], others: tuple[str, ...]) -> bool:
    return any(matches_any(glob, others) for glob in some) or any(matches_any(glob, some) for glob in others)


def idle_globs(
    rulebook: Rulebook, tools: Collection[str], silent: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each glob that matches none of `tools` and cannot be for a `silent` upstream, with its place."""
    for place, globs in tool_globs(rulebook):
        for glob in globs:
            if not matches_any(glob, tools) and not any(may_reach(glob, upstream) for upstream in silent):
                yield place, glob


def tool_globs(rulebook: Rulebook) -> list[tuple[str, tuple[str, ...]]]:
    entries: list[Rule | Guard | Budget] = [*rulebook.all_rules, *rulebook.guards, *rulebook.budgets]
    named = [(each.name, each.tools) for each in entries]
    named += [("rate_limits", limit.tools) for limit in rulebook.limits]
    return named + [("labels", rule.tools) for rule in rulebook.label_rules]


def _expressions(rulebook: Rulebook) -> Iterator[tuple[str, Expression]]:
    sources = [(rule.name, rule.when) for rule in rulebook.all_rules]
    sources += [(rule.name, rule.earn_trust.when) for rule in rulebook.all_rules if rule.earn_trust]
    sources += [("rate_limits", limit.when) for limit in rulebook.limits]
    sources += [("labels", rule.when) for rule in rulebook.label_rules]
    yield from ((place, compiled(source)) for place, source in sources if source)
    yield from ((budget.name, compiled_cost(budget.cost)) for budget in rulebook.budgets)
