"""Who must approve a held call. There is no I/O here."""

from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from gateway.base.principal import Principal
from gateway.policy.verdict import Verdict


class Deciders(Struct, frozen=True):
    """What one rule asks for."""

    approvers: tuple[str, ...] = ()
    quorum: int = 1
    owner_may_approve: bool = True
    confirmer: str | None = None  # the agent's person, who alone decides, and needs no role
    approvals: int = 0  # so far

    def objection_to(self, decider: Principal, principal: str, owner: str | None) -> str | None:
        """`principal` asked for the call."""
        if self.confirmer is not None:
            is_person = decider.kind == "user" and decider.id == self.confirmer
            return None if is_person else "Only the agent's own person can confirm it"
        if decider.kind != "user" or "approver" not in decider.roles:
            return "Deciding needs the approver role"
        if decider.id == principal:
            return "Nobody decides their own request"
        if decider.id == owner and not self.owner_may_approve:
            return "An agent's own user decides only under a rule that has owner_may_approve: true"
        if self.approvers and set(self.approvers).isdisjoint(decider.groups):
            return f"Deciding needs membership of one of these groups: {', '.join(self.approvers)}"
        return None

    def in_words(self) -> str:
        """Who is to approve."""
        who = " or ".join(self.approvers) or ("any approver" if self.quorum == 1 else "the approvers")
        return self.confirmer or (who if self.quorum == 1 else f"{self.quorum} from {who}")

    def implies(self, other: "Deciders") -> bool:
        """Whether any votes that meet these terms meet the other's too."""
        is_within = not other.approvers or bool(
            self.approvers and set(self.approvers) <= set(other.approvers)
        )
        is_as_strict = self.quorum >= other.quorum and self.owner_may_approve <= other.owner_may_approve
        return self.confirmer == other.confirmer and is_within and is_as_strict

    def with_vote(self, voter: Principal, principal: str, owner: str | None) -> Self:
        counts = self.objection_to(voter, principal, owner) is None
        return replace(self, approvals=self.approvals + counts)


def deciders_under(verdict: Verdict, requester: Principal) -> tuple[Deciders, ...]:
    """Several, if different people have to agree."""
    kept: list[Deciders] = []
    for new in (_asked_by(part, requester) for part in verdict.parts or (verdict,)):
        if not any(each.implies(new) for each in kept):
            kept = [*(each for each in kept if not new.implies(each)), new]
    return tuple(kept)


def _asked_by(verdict: Verdict, requester: Principal) -> Deciders:
    assert verdict.rule is not None
    if verdict.effect == "confirm":
        return Deciders(confirmer=requester.owner)
    return Deciders(verdict.rule.approvers, verdict.rule.quorum, verdict.rule.lets_owner_approve(requester))


def suffice(held: Sequence[Deciders], needed: Sequence[Deciders]) -> bool:
    return all(any(each.implies(other) for each in held) for other in needed)


def as_decision_fields(deciders: tuple[Deciders, ...]) -> dict[str, Any]:
    """With several, the fields for one say who has a part at all, and `each_of` has the terms."""
    by_role = [each for each in deciders if each.confirmer is None]
    is_open = any(not each.approvers for each in by_role)
    groups = dict.fromkeys(group for each in by_role for group in each.approvers)
    return {
        "approvers": () if is_open else tuple(groups),
        "quorum": max(each.quorum for each in deciders),
        "owner_may_approve": any(each.owner_may_approve for each in deciders),
        "confirmer": None if by_role else deciders[0].confirmer,
        "each_of": deciders if len(deciders) > 1 else (),
    }
