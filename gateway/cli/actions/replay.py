"""What `mcp-gateway policy replay` does."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import IO

import msgspec

from gateway.activity.events import Event, decode_event
from gateway.cli.access import GatewayAccess
from gateway.cli.actions.dry_run import after_budgets, inspected
from gateway.cli.actions.policy import UNGOVERNED, chosen
from gateway.cli.actions.recorded import as_recorded, started_at
from gateway.cli.api_client import ApiClient, run
from gateway.cli.failures import one_line_errors
from gateway.cli.output import counting, print_json, print_rows
from gateway.policy.arguments import Arguments
from gateway.policy.budgets import Charge, Window, charges_of
from gateway.policy.conditions import Variables, compiled_cost
from gateway.policy.examples import can_read, kept_arguments, rejudge
from gateway.policy.files import load_rulebook
from gateway.policy.labels import circumstances_of
from gateway.policy.plan import Plan
from gateway.policy.rulebook import Rulebook

_STOPPED = ("deny", "blocked", "over_budget")
_COLUMNS = ("tool", "was", "would_be", "rule", "calls")
_SHADOW_COLUMNS = ("tool", "rule", "effect", "calls")


def run_replay(
    files: list[Path], default: str | None, access: GatewayAccess, since: str | None, as_json: bool
) -> None:
    with one_line_errors():
        replay = Replay(load_rulebook(*chosen(files, default, access.config)))
    with tempfile.TemporaryFile() as spool:
        for event in _oldest_first(spool, run(access, lambda client: _download(client, since, spool))):
            replay.add(event)
    tally = replay.verdicts
    rows = [dict(zip(_COLUMNS, (*key, n), strict=True)) for key, n in tally.most_common() if key[1] != key[2]]
    shadows = [dict(zip(_SHADOW_COLUMNS, (*key, n), strict=True)) for key, n in replay.shadows.most_common()]
    unknown = sum(n for key, n in tally.items() if key[2] == "unknown")
    changed = sum(n for key, n in tally.items() if key[2] not in (key[1], "unknown"))
    if as_json:
        totals = {"calls": tally.total(), "changed": changed, "unknown": unknown}
        print_json(totals | {"items": rows, "shadow": shadows})
        return
    print_rows(rows, _COLUMNS, False, "No verdict would change.")
    print(f"\n{changed} of {tally.total()} calls would get another verdict.")
    if unknown:
        print(f"For {unknown} it is unknown: policy reads arguments that were redacted or not recorded.")
    if replay.rulebook.guards:
        print("Guards saw only the recorded arguments: no results, and nothing that activity masks.")
    if shadows:
        print("\nShadow rules would have noted:\n")
        print_rows(shadows, _SHADOW_COLUMNS, False, "")


async def _download(client: ApiClient, since: str | None, spool: IO[bytes]) -> list[int]:
    """Events come newest first, and may be too many for memory. Returns where each thousand starts."""
    starts, count = [], 0
    with counting("events") as progress:
        async for item in client.items("GET /v1/activity", since=since, limit=1000):
            starts += [spool.tell()] * (count % 1000 == 0)
            spool.write(msgspec.json.encode(item) + b"\n")
            count += 1
            progress()
    return [*starts, spool.tell()]


def _oldest_first(spool: IO[bytes], starts: list[int]) -> Iterator[Event]:
    for end, start in pairwise(reversed(starts)):
        spool.seek(start)
        yield from map(decode_event, reversed(spool.read(end - start).splitlines()))


class Replay:
    """Labels and budgets build up from the calls that it is given, in order."""

    def __init__(self, rulebook: Rulebook) -> None:
        self.rulebook = rulebook
        self.verdicts: Counter[tuple[str, str, str, str | None]] = Counter()
        self.shadows: Counter[tuple[str, str, str]] = Counter()
        self._simulated = {rule.add for rule in rulebook.label_rules if rule.tools}  # others are as recorded
        self._labels: dict[str, dict[str, datetime]] = {}  # each principal's, with their ends
        self._windows: dict[str, Window | None] = {}

    def add(self, event: Event) -> None:
        recorded = as_recorded(event)
        unjudged = event.outcome in ("invalid", "rate_limited") and event.rule is None
        if recorded is None or event.facts is None or event.tool in (None, *UNGOVERNED) or unjudged:
            return
        plan, kept = self.rulebook.plan(recorded[1], recorded[0]), kept_arguments(event.arguments)
        began, given = started_at(event), self._labels.setdefault(event.principal, {})
        labels = {*event.facts.labels} - self._simulated | {
            label for label, end in given.items() if end > began
        }
        circumstances = circumstances_of(began, sorted(labels))
        charges = charges_of(kept or {}, plan, recorded[0], circumstances)
        would_be, by = self._judge(event, plan, kept, circumstances, charges)
        was = _verdict_then(event)
        if event.type == "call":
            self.verdicts[plan.subject.name, was, would_be, by] += 1
            self.shadows.update(
                (plan.subject.name, *each) for each in plan.shadowed(kept, circumstances).items()
            )
        would_run = event.ran in ("yes", "maybe") or (would_be == "allow" and was in _STOPPED)
        if not would_run or would_be in _STOPPED:
            return
        for label, life in (
            plan.label_lives(kept).items() if (event.code, event.ran) != ("blocked", "yes") else ()
        ):
            given[label] = max(given.get(label, event.time), event.time + timedelta(seconds=life))
        for charge in charges if event.outcome != "input_required" else ():
            self._windows[charge.key] = charge.added_to(self._window(charge, began), began)

    def _judge(
        self,
        event: Event,
        plan: Plan,
        kept: Arguments | None,
        circumstances: Variables,
        charges: list[Charge],
    ) -> tuple[str, str | None]:
        if plan.usable and plan.argument_guards:
            if event.code == "blocked" and event.ran == "no":  # what was found has not been kept
                return "unknown", None
            if kept is not None:
                inspection = inspected(plan.argument_guards, "arguments", {"arguments": event.arguments})
                if inspection.block is not None:
                    return "blocked", inspection.block.guard
                kept = kept_arguments(inspection.fields["arguments"])
        verdict = rejudge(plan, kept, circumstances)
        has_costs = all(can_read(compiled_cost(budget.cost), kept) for budget in plan.budgets)
        if verdict is None or not (has_costs or verdict.effect == "deny"):
            return "unknown", None
        is_new = not event.follow_up
        quotes = [charge.quote(self._window(charge, started_at(event))) for charge in charges if is_new]
        return after_budgets(verdict, plan, quotes)[:2]

    def _window(self, charge: Charge, now: datetime) -> Window | None:
        window = self._windows.get(charge.key)
        return window if window and window.renews_at > now else None


def _verdict_then(event: Event) -> str:
    if event.code in ("blocked", "over_budget") and event.ran == "no" and not event.decision_id:
        return event.code
    if event.decision_id or event.decided_by or event.outcome == "rate_limited":
        return "confirm" if event.facts and event.facts.confirm else "approve"
    return "deny" if event.outcome == "denied" and event.code != "blocked" else "allow"
