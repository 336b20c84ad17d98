"""`/v1/labels` and `/v1/budgets`."""

from msgspec.structs import asdict

from gateway.api.paging import Listed, PageQuery, listed
from gateway.api.routes import ANY_ID, Route
from gateway.audit.log import AuditLog
from gateway.base.clock import Clock
from gateway.base.errors import Forbidden, NotFound
from gateway.base.principal import Principal
from gateway.policy import budgets as stored_budgets
from gateway.policy import labels as stored_labels
from gateway.policy.budgets import Balance, Budgets, Window, balance_of, key_of
from gateway.policy.current import CurrentPolicy
from gateway.policy.labels import Exposure, Labels, names_of
from gateway.policy.model import Budget, CountedBy, counted_for
from gateway.store.contract import Delete, Store
from gateway.store.retry import retry_on_conflict


class BudgetUse(Balance, frozen=True, kw_only=True):
    by: CountedBy
    per_seconds: float
    over: str


def label_routes(labels: Labels, audit: AuditLog, store: Store, clock: Clock) -> list[Route]:
    async def list_labels(caller: Principal, query: PageQuery) -> Listed[Exposure]:
        """The labels of the caller and its agents. Admins and auditors see everyone's."""
        index = stored_labels.EVERYONE if caller.oversees else stored_labels.index_of(caller.id)
        found, position = await labels.records.newest(index, query.limit, query.position())
        return listed([exposure.at(clock.moment()) for exposure in found], position)

    @retry_on_conflict
    async def clear_labels(caller: Principal, id: str) -> None:
        """Take all labels off a principal. For its person, or an admin."""
        if caller.kind != "user":
            raise Forbidden("Only a person can clear labels")
        exposure, version = await labels.records.get(id)
        if exposure is None or not (caller.is_admin or caller.id == exposure.person):
            raise NotFound("That principal has no labels that you may clear")
        cleared = names_of(exposure.at(clock.moment()).labels)
        noted = audit.record(caller.id, "labels.cleared", id, labels=cleared)
        await store.commit([Delete(labels.records.name, id, version), noted])

    return [
        Route("GET", "/v1/labels", list_labels),
        Route("DELETE", "/v1/labels/{id}", clear_labels, id_pattern=ANY_ID),
    ]


def budget_routes(budgets: Budgets, policy: CurrentPolicy) -> list[Route]:
    async def list_budgets(caller: Principal, query: PageQuery) -> Listed[BudgetUse]:
        """What the caller and its agents have used of each budget. Admins and auditors see everyone's."""
        in_force = {budget.name: budget for budget in policy.rulebook.budgets}

        def is_shown(window: Window) -> bool:
            if (budget := in_force.get(window.budget)) is None or window.key != key_of(budget, window.holder):
                return False
            return (
                caller.oversees
                or caller.id == window.owner
                or window.holder == counted_for(budget.by, caller)
            )

        own = {stored_budgets.SHARED, *map(stored_budgets.index_of, {caller.id, caller.owner or caller.id})}
        indexes = [stored_budgets.EVERYONE] if caller.oversees else sorted(own)
        windows, position = await budgets.records.newest(indexes, query.limit, query.position(), is_shown)
        items = [_use(in_force[window.budget], window.holder, window) for window in windows]
        if query.cursor is None and position is None:
            unused = (each for each in in_force.values() if all(each.name != item.budget for item in items))
            items += [
                _use(each, None if caller.oversees else counted_for(each.by, caller), None) for each in unused
            ]
        return listed(items, position)

    return [Route("GET", "/v1/budgets", list_budgets)]


def _use(budget: Budget, holder: str | None, window: Window | None) -> BudgetUse:
    balance = asdict(balance_of(budget, holder, window))
    return BudgetUse(**balance, by=budget.by, per_seconds=float(budget.per), over=budget.over)
