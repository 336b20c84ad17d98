"""The rules of all policy files, in order, and what they make of a call."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.base.principal import ANONYMOUS, Principal
from gateway.policy.arguments import Arguments
from gateway.policy.conditions import FIELDS, Condition, Facts, Unknown, compiled
from gateway.policy.model import Category, Effect, PolicyFile, RateLimit, Rule
from gateway.protocol.call import Caller
from gateway.protocol.errors import Refusal
from gateway.protocol.tools import Hints
from gateway.settings.document import ConfigError, read_document

MAX_PLANS = 16_384
MAX_CACHED_NAME = 256


class Subject(NamedTuple):
    """What a caller wants to use."""

    category: Category
    name: str  # `<upstream>__<original name>`, or a URI
    upstream: str
    hints: Hints = Hints()
    listed: bool = True  # if not, there is no telling how loosely its server reads the name

    def facts(self, principal: Principal) -> Facts:
        tool = {"tool": {"name": self.name, **asdict(self.hints)}} if self.category == "tools" else {}
        return {**_known_of(principal), "upstream": self.upstream, **tool}


class Verdict(Struct, frozen=True):
    effect: Effect
    rule: Rule | None = None  # None: the default
    unevaluated: str | None = None  # why its condition could not be evaluated, if that is why it matched


class Plan(Struct, frozen=True):
    """What is left of the rules for one principal and subject, before the arguments are known."""

    facts: Facts
    steps: tuple[tuple[Rule, Condition | bool | Unknown], ...]
    default: Effect
    anonymous: bool
    limits: tuple[RateLimit, ...] = ()
    fixed: Verdict | None = None  # set if no arguments can change it
    usable: bool = True  # whether any arguments could get the call through
    barred_by: str | None = None  # if not, the rule that sees to that

    def verdict(self, arguments: Arguments) -> Verdict:
        return self.fixed or self.settle(self.outcomes(arguments))

    def outcomes(self, arguments: Arguments) -> Iterator[tuple[Rule, bool | Unknown]]:
        for rule, when in self.steps:
            yield rule, when.evaluate(self.facts, arguments) if isinstance(when, Condition) else when

    def settle(self, outcomes: Iterator[tuple[Rule, bool | Unknown]]) -> Verdict:
        """The first match wins. A condition that cannot be evaluated fails closed: deny matches,
        allow does not, and approve does unless a later deny does."""
        found = None
        for rule, outcome in outcomes:
            doubt = outcome.why if isinstance(outcome, Unknown) else None
            if outcome is False or (doubt and rule.effect == "allow") or (found and rule.effect != "deny"):
                continue
            found = Verdict(rule.effect, rule, doubt)
            if doubt is None or rule.effect == "deny":
                break
        found = found or Verdict(self.default)
        return replace(found, effect="deny") if self.anonymous and found.effect == "approve" else found


class Rulebook:
    def __init__(self, files: Sequence[PolicyFile], default: Effect) -> None:
        self.source = tuple(files), default
        self.rules = [rule for file in files for rule in file.rules]
        self.limits = [limit for file in files for limit in file.rate_limits]
        self.default = default
        self.restricts = default != "allow" or any(rule.effect != "allow" for rule in self.rules)
        self.reads_principal = any(rule.when and compiled(rule.when).reads_principal for rule in self.rules)
        self._cached_plan = lru_cache(MAX_PLANS)(self.fresh_plan)
        self.granting_globs = lru_cache(MAX_PLANS)(self._granting_globs)

    def plan(self, subject: Subject, principal: Principal) -> Plan:
        return (self._cached_plan if len(subject.name) <= MAX_CACHED_NAME else self.fresh_plan)(
            subject, principal
        )

    def fresh_plan(self, subject: Subject, principal: Principal) -> Plan:
        facts, anonymous = subject.facts(principal), principal.id == ANONYMOUS.id
        steps: list[tuple[Rule, Condition | bool | Unknown]] = []
        for rule in self.rules:
            if _covers(getattr(rule, subject.category), subject, rule.effect):
                condition = compiled(rule.when) if rule.when else None
                outcome = True if condition is None else condition.evaluate(facts)
                if condition is not None and condition.reads_args and isinstance(outcome, Unknown):
                    steps.append((rule, condition))
                elif outcome is not False:
                    steps.append((rule, outcome))
        limits = [
            limit
            for limit in self.limits
            if subject.category == "tools" and _covers(limit.tools, subject, "deny")
        ]
        plan = Plan(facts, tuple(steps), self.default, anonymous, tuple(limits))
        if not steps or steps[0][1] is True or not any(isinstance(when, Condition) for _, when in steps):
            plan = replace(plan, fixed=plan.verdict({}))
        best = plan.settle(_at_best(plan))
        return replace(plan, usable=best.effect != "deny", barred_by=best.rule.name if best.rule else None)

    def can_hold(self, principal: Principal, upstream: str | None) -> bool:
        """Whether any rule might hold a call of this principal's, to one upstream or to any."""
        facts = {**_known_of(principal), **({"upstream": upstream} if upstream else {})}
        for rule in self.rules if principal.id != ANONYMOUS.id else ():
            outcome = compiled(rule.when).evaluate(facts) if rule.when else True
            if outcome is not False and any(_may_reach(glob, upstream) for glob in rule.tools):
                if rule.effect == "approve":
                    return True
                if outcome is True and "*" in rule.tools:
                    return False
        return False

    def _granting_globs(self, category: Category, upstream: str, principal: Principal) -> tuple[str, ...]:
        """Those under which a principal might use something of an upstream's, whatever that lists."""
        facts, found = {**_known_of(principal), "upstream": upstream}, list[str]()
        named = None if category == "resources" else upstream  # a URI does not say whose it is
        for rule in self.rules:
            globs = [glob for glob in getattr(rule, category) if _may_reach(glob, named)]
            outcome = compiled(rule.when).evaluate(facts) if globs and rule.when else bool(globs)
            if rule.effect == "allow" or (rule.effect == "approve" and principal.id != ANONYMOUS.id):
                found += globs if outcome is not False else ()
            elif outcome is True and any(_takes_all(glob, named) for glob in globs):
                return tuple(found)
        return (*found, "*") if self.default == "allow" else tuple(found)

    def differs_by_principal(self, subject: Subject) -> bool:
        """Whether one caller might be allowed it and another not."""
        for rule in self.rules:
            if _covers(getattr(rule, subject.category), subject, rule.effect):
                condition = compiled(rule.when) if rule.when else None
                outcome = True if condition is None else condition.evaluate({"upstream": subject.upstream})
                if outcome is True:
                    return False
                if outcome is not False and condition is not None and condition.reads_principal:
                    return True
        return False

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each rule with a condition that may not mean what it seems to, and the remedy."""
        for rule in self.rules:
            for source in (rule.when, rule.earn_trust.when if rule.earn_trust else None):
                if source and (warning := compiled(source).warning):
                    yield rule.name, warning

    def idle_globs(self, tools: Collection[str], silent: Collection[str]) -> Iterator[tuple[str, str]]:
        """Each glob that matches none of `tools` and cannot be for a `silent` upstream, with its rule."""
        named = [(rule.name, rule.tools) for rule in self.rules]
        for name, globs in named + [("rate_limits", limit.tools) for limit in self.limits]:
            for glob in globs:
                if not matches_any(glob, tools) and not any(_may_reach(glob, u) for u in silent):
                    yield name, glob


class InForce:
    """The rulebook that judges now. A reload replaces it."""

    def __init__(self, rulebook: Rulebook, anonymous: bool) -> None:
        self.use(rulebook, anonymous)

    def use(self, rulebook: Rulebook, anonymous: bool) -> None:
        self.rulebook = rulebook
        # Whether two callers can be shown different lists or instructions.
        self.differs_by_caller = rulebook.reads_principal or anonymous

    def can_hold(self, caller: Caller) -> bool:
        return self.rulebook.can_hold(caller.principal, caller.scope)


def denial(verdict: Verdict) -> Refusal:
    rule = verdict.rule
    if rule is None:
        return Refusal("denied", "No rule of the gateway's policy allows this call")
    cause = f"The policy rule '{rule.name}' denies this call"
    if rule.effect == "approve":
        cause = "This call needs a person's approval, which a caller without a credential cannot ask for"
    cause += f": {rule.reason.rstrip('. ')}" if rule.reason else ""
    if verdict.unevaluated is None:
        return Refusal("denied", cause, rule=rule.name)
    advice = f"The rule could not read the arguments ({verdict.unevaluated}); check them."
    return Refusal("denied", cause, advice, rule=rule.name)


def load_files(paths: Sequence[Path], environment: Mapping[str, str]) -> list[PolicyFile]:
    files, homes = [], dict[str, Path]()
    for path in paths:
        file = read_document(path, PolicyFile, environment)
        rules = [replace(rule, name=rule.name or f"{path.stem}#{n}") for n, rule in enumerate(file.rules, 1)]
        for rule in rules:
            if rule.name in homes:
                raise ConfigError(f"{path}: the rule '{rule.name}' is in {homes[rule.name]} too; rename one")
            homes[rule.name] = path
        files.append(replace(file, rules=tuple(rules)))
    return files


def load_rulebook(paths: Sequence[Path], default: Effect) -> Rulebook:
    return Rulebook(load_files(paths, os.environ), default)


def matches_any(glob: str, names: Collection[str]) -> bool:
    return any(map(_matcher((glob,), False), names))


def _at_best(plan: Plan) -> Iterator[tuple[Rule, bool | Unknown]]:
    """The outcomes under arguments that suit the caller."""
    for rule, when in plan.steps:
        passes = rule.effect == "allow" or (rule.effect == "approve" and not plan.anonymous)
        yield rule, passes if isinstance(when, Condition) else when


def _known_of(principal: Principal) -> dict[str, Any]:
    values = {name: getattr(principal, name) for name in FIELDS["principal"]}
    return {"principal": {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}}


def _covers(globs: tuple[str, ...], subject: Subject, effect: Effect) -> bool:
    """To allow, a rule must match however the name is read. To restrict, one reading is enough."""
    if subject.listed or not globs:
        return bool(_matcher(globs, False)(subject.name))
    reread = _resolved if subject.category == "resources" else _stripped
    strict = effect == "allow"
    as_sent = _matcher(globs, not strict)(subject.name)
    # A glob is reread too, so that its own escapes are resolved alike. Where that cuts it short at a
    # "?", it would restrict more than it says, so it then counts only as written.
    loose = tuple(reread(glob) if strict or "?" not in glob else glob for glob in globs)
    as_read = _matcher(loose + globs, not strict)(reread(subject.name))
    return bool(as_sent and as_read if strict else as_sent or as_read)


def _stripped(name: str) -> str:
    return "__".join(part.strip() for part in name.split("__", 1))


def _resolved(uri: str) -> str:
    """What a server might take it for. URL parsers drop tabs and line breaks, and several read a
    backslash as a slash."""
    loose = re.sub(r"(?s)[?#\0].*", "", re.sub(r"[\t\r\n]", "", uri).strip())
    loose = re.sub(r"(?i)^file:(//localhost(?=/)|(?=/[^/]))", "file://", unquote(loose).replace("\\", "/"))
    root, path = re.findall(r"(?s)^([^/]*(?://[^/]*)?)(.*)", loose)[0]
    resolved = posixpath.normpath("/" + path.lstrip("/")) if path else ""
    return str(root) + resolved + ("/" if path.endswith("/") and resolved != "/" else "")


@lru_cache(maxsize=4096)
def _matcher(globs: tuple[str, ...], any_case: bool) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)", re.IGNORECASE * any_case).match


def _may_reach(glob: str, upstream: str | None) -> bool:
    literal = re.split(r"[*?\[]", glob)[0]
    return upstream is None or literal.startswith(f"{upstream}__") or f"{upstream}__".startswith(literal)


def _takes_all(glob: str, upstream: str | None) -> bool:
    """Whether it matches every name of an upstream's, or with None every name."""
    return glob.endswith("*") and bool(_matcher((glob,), False)(f"{upstream}__" if upstream else ""))
