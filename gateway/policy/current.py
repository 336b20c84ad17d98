"""The policy in force."""

from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import Caller


class CurrentPolicy:
    """The rulebook that judges now. A reload replaces it."""

    def __init__(self, rulebook: Rulebook, anonymous: bool) -> None:
        self.use(rulebook, anonymous)

    def use(self, rulebook: Rulebook, anonymous: bool) -> None:
        self.rulebook = rulebook
        # Whether two callers can be shown different lists or instructions.
        self.differs_by_caller = rulebook.reads_principal or anonymous

    def can_hold(self, caller: Caller) -> bool:
        upstreams = [None] if caller.endpoint.upstreams is None else caller.endpoint.upstreams
        return any(self.rulebook.can_hold(caller.principal, upstream) for upstream in upstreams)
