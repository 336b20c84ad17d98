"""The format of a policy file."""

import hashlib
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import field
from msgspec.structs import asdict, replace

from gateway.base.principal import Kind, Principal, Role
from gateway.policy.conditions import compiled
from gateway.settings.document import Duration, Invalid
from gateway.settings.section import Section, about

Effect = Literal["allow", "deny", "approve"]
Category = Literal["tools", "resources", "prompts"]
_APPROVAL_TERMS: dict[str, list[object]] = {
    "approvers": [()],
    "quorum": [1],
    "owner_may_approve": [None, True],
    "earn_trust": [None],
}


def _check_condition(source: str | None) -> None:
    try:
        if source is not None:
            compiled(source)
    except ValueError as error:
        raise Invalid("when", because=str(error)) from None


class EarnTrust(Section, frozen=True, kw_only=True):
    after: Annotated[int, about("Consecutive approvals that earn it.", ge=1)]
    when: str | None = None
    expire: Duration = Duration(30 * 86400)

    def __post_init__(self) -> None:
        _check_condition(self.when)


class Rule(Section, frozen=True, kw_only=True):
    name: str = ""  # the loader names one that has none after its place
    tools: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    when: str | None = None
    effect: Effect
    reason: str | None = None
    approvers: tuple[str, ...] = ()
    quorum: Annotated[int, about("Distinct people who must approve.", ge=1, le=100)] = 1
    owner_may_approve: bool | None = None  # unset: yes for a service agent, no for a personal one
    earn_trust: EarnTrust | None = None

    def __post_init__(self) -> None:
        if not (self.tools or self.resources or self.prompts):
            raise Invalid(because='needs tools, resources or prompts; write tools: ["*"] for every tool')
        if len(self.name) > 200 or not self.name.isprintable():
            raise Invalid("name", because="must be one line of at most 200 characters, none invisible")
        if self.effect == "approve" and (self.resources or self.prompts):
            raise Invalid(
                "effect", because="only tools can be held; resources and prompts take allow or deny"
            )
        for key, defaults in _APPROVAL_TERMS.items():
            if self.effect != "approve" and getattr(self, key) not in defaults:
                raise Invalid(key, because="applies only with 'effect: approve'; remove it")
        _check_condition(self.when)

    @property
    def fingerprint(self) -> str:
        """Stored trust has it, so it must stay what it was in earlier releases."""
        rule = replace(self, owner_may_approve=self.owner_may_approve is not False)
        return hashlib.sha256(msgspec.json.encode(rule, enc_hook=float)).hexdigest()[:32]

    def lets_owner_approve(self, requester: Principal) -> bool:
        return not requester.personal if self.owner_may_approve is None else self.owner_may_approve


class RateLimit(Section, frozen=True, kw_only=True):
    tools: tuple[str, ...]
    calls: Annotated[int, about("Per principal.", ge=1)]
    per: Duration

    def __post_init__(self) -> None:
        if not self.tools:
            raise Invalid("tools", because='is empty; write ["*"] for every tool')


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
    expect: Effect
    rule: str | None = None

    def __post_init__(self) -> None:
        if [self.tool, self.resource, self.prompt].count(None) != 2:
            raise Invalid(because="needs exactly one of tool, resource and prompt")


class PolicyFile(Section, frozen=True, kw_only=True):
    rules: tuple[Rule, ...] = ()
    rate_limits: tuple[RateLimit, ...] = ()
    tests: tuple[Example, ...] = ()

    def __post_init__(self) -> None:
        if not (self.rules or self.rate_limits or self.tests):  # as while an editor is still saving it
            raise Invalid(because="has no rules, rate_limits or tests; take it out of policy.files")
        for index, rule in enumerate(self.rules):
            if rule.name and rule.name in (earlier.name for earlier in self.rules[:index]):
                raise Invalid("rules", index, "name", because="an earlier rule has this name")
