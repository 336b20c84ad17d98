"""A gateway with one guarantee switched off, to show that the audit notices. Its first argument names it."""

import asyncio
import sys

from msgspec.structs import replace

from gateway.activity.journal import Journal
from gateway.approvals.decision import TRANSITIONS
from gateway.cli import main
from gateway.store.contract import EVEN_IF_FULL, Put
from gateway.store.postgres.store import PostgresStore
from gateway.store.redis.store import RedisStore
from gateway.store.sqlite.store import SqliteStore


def _wrap(method, wrapper):
    for engine in (SqliteStore, RedisStore, PostgresStore):
        own = getattr(engine, method)
        setattr(engine, method, lambda *arguments, own=own, **options: wrapper(own, *arguments, **options))


def _alter_updates(table, alter):
    def commit(own, store, writes, **options):
        altered = [alter(each) if type(each) is Put and each.table == table else each for each in writes]
        return own(store, altered, **options)

    _wrap("commit", commit)


def at_most_once():
    """An approved call whose gateway has died is tried again."""
    TRANSITIONS["running"]["lose"] = "approved"
    TRANSITIONS["approved"]["resume"] = "running"


def approval():
    """A denial counts as an approval."""
    TRANSITIONS["pending_approval"]["deny"] = "approved"


def atomic_budgets():
    """A charge does not check that the balance is still the one that was read."""
    _alter_updates("budgets", lambda put: replace(put, expect=None))


def stored_refresh():
    """A connection's new tokens are used, and not stored."""
    _alter_updates("connections", lambda put: EVEN_IF_FULL if put.expect else put)


def job_lease():
    """A delivery whose gateway has died never falls due again."""
    _wrap("claim", lambda own, store, queue, lease, limit: own(store, queue, lease=86400, limit=limit))


def event_before_answer():
    def add_later(*arguments):
        loop = asyncio.get_running_loop()
        loop.call_later(0.1, add, *arguments)
        (stored := loop.create_future()).set_result(None)
        return stored

    add, Journal.add = Journal.add, add_later


GUARANTEES = {
    each.__name__.replace("_", "-"): each
    for each in (at_most_once, approval, atomic_budgets, stored_refresh, job_lease, event_before_answer)
}

if __name__ == "__main__":
    GUARANTEES[sys.argv.pop(1)]()
    main()
