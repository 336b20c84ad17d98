"""Counts costs against `budgets`, in the store. A call is charged to all of its budgets, or none."""

import asyncio
import hashlib
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.principal import Principal
from gateway.policy.arguments import Arguments
from gateway.policy.conditions import Unknown, Variables, plain
from gateway.policy.model import Budget, counted_for
from gateway.policy.plan import Plan
from gateway.protocol.fields import encode
from gateway.store.contract import Put, Store, time_rank
from gateway.store.grouped import GroupedChanges
from gateway.store.table import Table

EVERYONE, SHARED = "all", "shared"
NOTHING = Decimal(0)


class Use(Struct, frozen=True):
    used: Decimal
    renews_at: datetime | None


class Window(Use, frozen=True):
    """One holder's use of one budget. It opens with the first charge after the last one has closed."""

    renews_at: datetime
    key: str
    budget: str
    holder: str | None
    owner: str | None  # of the holder, if that is an agent


class Balance(Struct, frozen=True, kw_only=True):
    budget: str
    holder: str | None  # None if everyone shares it
    limit: Decimal
    used: Decimal
    left: Decimal
    renews_at: datetime | None  # None while nothing is charged


class Quote(Balance, frozen=True, kw_only=True):
    """A balance before one call, and what that call means for it."""

    cost: Decimal | None
    over: bool
    unevaluated: str | None = None  # why it has no cost


class Charge(Struct, frozen=True):
    budget: Budget
    principal: Principal
    cost: Decimal | Unknown

    @property
    def key(self) -> str:
        return key_of(self.budget, counted_for(self.budget.by, self.principal))

    def is_over(self, window: Use | None) -> bool:
        left = max(self.budget.limit - window.used, NOTHING) if window else self.budget.limit
        return isinstance(self.cost, Unknown) or self.cost > left

    def quote(self, window: Use | None) -> Quote:
        balance = balance_of(self.budget, counted_for(self.budget.by, self.principal), window)
        if isinstance(self.cost, Unknown):
            return Quote(**asdict(balance), cost=None, over=True, unevaluated=self.cost.why)
        return Quote(**asdict(balance), cost=self.cost, over=self.is_over(window))

    def added_to(self, window: Window | None, now: datetime) -> Window | None:
        if isinstance(self.cost, Unknown) or not self.cost:
            return window
        if window is not None:
            return replace(window, used=plain(window.used + self.cost))
        holder, ends = counted_for(self.budget.by, self.principal), now + timedelta(seconds=self.budget.per)
        owner = self.principal.owner if holder == self.principal.id else None
        return Window(self.cost, ends, self.key, self.budget.name, holder, owner)


class BudgetReservation(Struct, frozen=True):
    refused: Sequence[Quote] = ()  # if it is not made, one for each budget
    charged: Sequence[tuple[Window, Decimal]] = ()


def balance_of(budget: Budget, holder: str | None, window: Use | None) -> Balance:
    used = window.used if window else NOTHING
    return Balance(
        budget=budget.name,
        holder=holder,
        limit=plain(budget.limit),
        used=used,
        left=plain(max(budget.limit - used, NOTHING)),
        renews_at=window.renews_at if window else None,
    )


def key_of(budget: Budget, holder: str | None) -> str:
    """It leaves out the limit, so changing that does not reset the use."""
    return _digest_of(budget.name, float(budget.per), budget.by, holder)


@lru_cache(maxsize=4096)
def _digest_of(*parts: object) -> str:
    return hashlib.sha256(encode(parts)).hexdigest()[:32]


def index_of(whose: str) -> str:
    """Of a principal's own, and their service agents'."""
    return f"of:{whose}"


def charges_of(
    arguments: Arguments, plan: Plan, principal: Principal, circumstances: Variables | None
) -> list[Charge]:
    return [Charge(each, principal, plan.cost(each, arguments, circumstances)) for each in plan.budgets]


class Budgets:
    def __init__(self, store: Store, clock: Clock, background: Background) -> None:
        self.records = Table(store, "budgets", Window)
        self._changes = GroupedChanges(store, self.records.name, Window, self._put, background)
        self._clock = clock

    async def quotes(self, charges: Sequence[Charge]) -> list[Quote]:
        windows = {each.key: each for each in await self.records.get_many([each.key for each in charges])}
        return [charge.quote(windows.get(charge.key)) for charge in charges]

    async def as_of_now(self, quotes: Sequence[Quote], in_force: Sequence[Budget]) -> tuple[Quote, ...]:
        """With today's balances. Whether each was `over` stays as it was."""
        budgets, renewed = {budget.name: budget for budget in in_force}, []
        for quote in quotes:
            if budget := budgets.get(quote.budget):
                window, _ = await self.records.get(key_of(budget, quote.holder))
                renewed.append(replace(quote, **asdict(balance_of(budget, quote.holder, window))))
        return tuple(renewed)

    def reserve(
        self, charges: Sequence[Charge], approved: Collection[str]
    ) -> asyncio.Future[BudgetReservation]:
        """`approved` names the budgets that a person has let this call exceed."""
        keyed = [(charge.key, charge) for charge in charges]

        def change(windows: dict[str, Window | None]) -> BudgetReservation:
            if any(each.is_over(windows[key]) and each.budget.name not in approved for key, each in keyed):
                return BudgetReservation(refused=[charge.quote(windows[key]) for key, charge in keyed])
            charged = []
            for key, charge in keyed:
                window = windows[key] = charge.added_to(windows[key], self._clock.moment())
                if window and isinstance(charge.cost, Decimal) and charge.cost:
                    charged.append((window, charge.cost))
            return BudgetReservation(charged=charged)

        return self._changes.apply([key for key, _ in keyed], change)

    def give_back(self, reservation: BudgetReservation) -> asyncio.Future[None]:
        """Only to the windows that were charged, and not to later ones."""

        def change(windows: dict[str, Window | None]) -> None:
            for then, cost in reservation.charged:
                if (now := windows[then.key]) is not None and now.renews_at == then.renews_at:
                    windows[then.key] = replace(now, used=plain(max(now.used - cost, NOTHING)))

        return self._changes.apply([window.key for window, _ in reservation.charged], change)

    def _put(self, key: str, window: Window, version: str) -> Put:
        ends = window.renews_at.timestamp()
        whose = [index_of(name) for name in (window.holder, window.owner) if name] or [SHARED]
        indexes = dict.fromkeys((EVERYONE, *whose), time_rank(ends))
        return Put(self.records.name, key, encode(window), version, ends, indexes)
