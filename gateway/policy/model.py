"""The format of a policy file."""

import hashlib
import re
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import field
from msgspec.structs import asdict

from gateway.base.principal import Kind, Principal, Role
from gateway.policy.conditions import MAX_AMOUNT, SMALLEST_AMOUNT, compiled, compiled_cost
from gateway.policy.entries import check_expression, check_globs, check_name, check_tools
from gateway.policy.guard_model import Guard
from gateway.settings.document import Duration, Invalid
from gateway.settings.section import Section, about
from gateway.settings.slack import tidy_channel

Effect = Literal["allow", "deny", "approve", "confirm"]
HOLDING: tuple[Effect, ...] = ("approve", "confirm")
CountedBy = Literal["principal", "owner", "all"]
Quorum = Annotated[int, about("Distinct people who must approve.", ge=1, le=100)]
LABEL_NAME = r"^[\w.:/-]{1,64}$"
DEFAULT_LABEL_LIFE = Duration(3600)
NAMED = ("rules", "guards", "budgets")  # the lists whose entries have names

_APPROVAL_TERMS: dict[str, list[object]] = {
    "approvers": [()],
    "quorum": [1],
    "owner_may_approve": [None, True],
    "earn_trust": [None],
    "channel": [None],
}


def counted_for(by: CountedBy, principal: Principal) -> str | None:
    """Whose count a call goes to. None is the one that everyone shares."""
    return {"principal": principal.charged_to, "owner": principal.owner or principal.id, "all": None}[by]


def _refuse_approval_terms(entry: Section, needed: str) -> None:
    for key, defaults in _APPROVAL_TERMS.items():
        if getattr(entry, key, None) not in defaults:
            raise Invalid(key, because=f"applies only with '{needed}'; remove it")


class EarnTrust(Section, frozen=True, kw_only=True):
    after: Annotated[int, about("Consecutive approvals that earn it.", ge=1)]
    when: str | None = None
    expire: Duration = Duration(30 * 86400)

    def __post_init__(self) -> None:
        check_expression(self.when)


class Rule(Section, frozen=True, kw_only=True):
    name: str = ""  # the loader names one that has none after its place
    tools: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    when: str | None = None
    effect: Effect
    reason: str | None = None
    approvers: tuple[str, ...] = ()
    quorum: Quorum = 1
    owner_may_approve: bool | None = None  # unset: yes for a service agent, no for a personal one
    earn_trust: EarnTrust | None = None
    mode: Literal["enforce", "shadow", "tighten"] = "enforce"
    channel: str | None = None  # in Slack

    def __post_init__(self) -> None:
        check_globs(self.tools, self.resources, self.prompts)
        check_name(self.name)
        if self.effect in HOLDING and (self.resources or self.prompts):
            raise Invalid(
                "effect", because="only tools can be held; resources and prompts take allow or deny"
            )
        if self.effect not in HOLDING:
            _refuse_approval_terms(self, "effect: approve")
        if self.effect == "confirm" and self.owner_may_approve is False:
            raise Invalid("owner_may_approve", because="under 'confirm' the agent's own person decides")
        if self.mode == "tighten" and self.effect == "allow":
            raise Invalid("mode", because="an allow rule cannot tighten anything")
        check_expression(self.when)
        tidy_channel(self, self.channel)

    @property
    def tightens(self) -> bool:
        """Whether the other rules still have their say once it has matched. After a denial they have none."""
        return self.mode == "tighten" and self.effect != "deny"

    @property
    def fingerprint(self) -> str:
        """Stored trust has it, so it must stay what it was in earlier releases."""
        fields = asdict(self) | {"owner_may_approve": self.owner_may_approve is not False}
        del fields["mode"], fields["channel"]
        return hashlib.sha256(msgspec.json.encode(fields, enc_hook=float)).hexdigest()[:32]

    def lets_owner_approve(self, requester: Principal) -> bool:
        return not requester.personal if self.owner_may_approve is None else self.owner_may_approve


class RateLimit(Section, frozen=True, kw_only=True):
    tools: tuple[str, ...]
    calls: Annotated[int, about("In each window.", ge=1)]
    per: Duration
    by: CountedBy = "principal"
    when: str | None = None

    def __post_init__(self) -> None:
        check_tools(self.tools)
        check_expression(self.when)


class LabelRule(Section, frozen=True, kw_only=True):
    tools: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    when: str | None = None
    add: str
    life: Duration = field(default=DEFAULT_LABEL_LIFE, name="for")

    def __post_init__(self) -> None:
        check_globs(self.tools, self.resources, self.prompts)
        if not re.fullmatch(LABEL_NAME, self.add):
            raise Invalid("add", because="must be one word of at most 64 letters, digits and _ . : / -")
        check_expression(self.when)
        if self.when and compiled(self.when).varies:
            raise Invalid("when", because="cannot read now or labels here")


class Budget(Section, frozen=True, kw_only=True):
    name: str = ""
    tools: tuple[str, ...]
    cost: str = "1"
    limit: Decimal
    per: Duration
    by: CountedBy = "principal"
    over: Literal["deny", "approve"] = "deny"
    approvers: tuple[str, ...] = ()
    quorum: Quorum = 1
    owner_may_approve: bool | None = None
    channel: str | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        check_tools(self.tools)
        check_expression(self.cost, "cost", compiled_cost)
        if not (self.limit.is_finite() and 0 <= self.limit <= MAX_AMOUNT) or self.limit % SMALLEST_AMOUNT:
            raise Invalid("limit", because=f"must be from 0 to {MAX_AMOUNT:,}, with at most 9 decimals")
        if self.over != "approve":
            _refuse_approval_terms(self, "over: approve")
        tidy_channel(self, self.channel)

    def as_rule(self) -> Rule:
        """The one that holds a call which is over it."""
        return Rule(
            name=self.name,
            tools=self.tools,
            effect="approve",
            approvers=self.approvers,
            quorum=self.quorum,
            owner_may_approve=self.owner_may_approve,
            channel=self.channel,
        )


class Who(Section, frozen=True, kw_only=True):
    SHORTHAND: ClassVar = "id"

    id: str = "someone"
    kind: Kind = "user"
    owner: str | None = None
    groups: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    personal: bool = False
    owner_roles: tuple[Role, ...] = ()

    def __post_init__(self) -> None:
        if self.personal and (self.kind != "agent" or self.owner is None):
            raise Invalid("personal", because="needs `kind: agent` and an owner")

    def as_principal(self) -> Principal:
        return Principal(**asdict(self))


class Example(Section, frozen=True, kw_only=True):
    """One of a file's `tests`."""

    name: str | None = None
    tool: str | None = None
    resource: str | None = None
    prompt: str | None = None
    upstream: str | None = None
    args: dict[str, Any] = {}
    principal: Who = field(default_factory=Who)
    read_only: bool = False
    destructive: bool = True
    idempotent: bool = False
    open_world: bool = True
    now: datetime | None = None
    labels: tuple[str, ...] = ()
    used: dict[str, Decimal] = {}  # of each budget
    result: Any = None  # text, or a whole result
    expect: Literal["allow", "deny", "approve", "confirm", "blocked", "over_budget"]
    rule: str | None = None
    expect_args: dict[str, Any] | None = None
    expect_result: Any = None
    expect_guards: tuple[str, ...] | None = None
    expect_labels: tuple[str, ...] | None = None
    expect_shadow: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if [self.tool, self.resource, self.prompt].count(None) != 2:
            raise Invalid(because="needs exactly one of tool, resource and prompt")
        if self.expect_result is not None and self.result is None:
            raise Invalid("expect_result", because="needs a sample in `result`")
        if not isinstance(self.result, str | dict | None):
            raise Invalid(
                "result", because="must be text, or a whole result such as {structuredContent: ...}"
            )
        if not all(amount.is_finite() and 0 <= amount <= MAX_AMOUNT for amount in self.used.values()):
            raise Invalid("used", because=f"must have amounts from 0 to {MAX_AMOUNT:,}")
        if self.expect == "confirm" and self.principal.owner is None:
            raise Invalid(
                "expect", because="only an agent's call is confirmed; add principal: {kind: agent, owner: a}"
            )


class PolicyFile(Section, frozen=True, kw_only=True):
    rules: tuple[Rule, ...] = ()
    rate_limits: tuple[RateLimit, ...] = ()
    guards: tuple[Guard, ...] = ()
    labels: tuple[LabelRule, ...] = ()
    budgets: tuple[Budget, ...] = ()
    tests: tuple[Example, ...] = ()

    def __post_init__(self) -> None:
        if not any(asdict(self).values()):  # as while an editor is still saving it
            raise Invalid(
                because="has no rules, limits, guards, labels, budgets or tests; take it out of policy.files"
            )
        for key in NAMED:
            names = [entry.name for entry in getattr(self, key)]
            for index, name in enumerate(names):
                if name and name in names[:index]:
                    raise Invalid(key, index, "name", because=f"an earlier {key[:-1]} has this name")
