"""What the `policy` commands do."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from gateway.activity.events import Event
from gateway.base.escaping import visible
from gateway.cli.access import DEFAULT_CONFIG, GatewayAccess
from gateway.cli.actions.recorded import as_recorded, typed
from gateway.cli.api_client import Client, run
from gateway.cli.failures import one_line_errors
from gateway.cli.output import counting, print_json, print_rows
from gateway.policy.examples import explain, rejudge
from gateway.policy.files import load_files, load_rulebook
from gateway.policy.model import Effect, Example
from gateway.policy.rulebook import Rulebook
from gateway.settings.loader import load_settings

UNGOVERNED = ("action__wait", "action__pending", "action__cancel")


def chosen(files: list[Path] | None, default: str | None, config: Path | None) -> tuple[list[Path], Effect]:
    if config or not files:
        policy = load_settings(config or DEFAULT_CONFIG, os.environ).policy
        files, default = files or list(policy.files), default or policy.default
    return files, "deny" if default == "deny" else "allow"


def run_tests(named: list[Path] | None, default: str | None, config: Path | None, as_json: bool) -> None:
    results = []
    with one_line_errors():
        paths, effect = chosen(named, default, config)
        for group in [[path] for path in paths] if named else [paths]:
            results += example_results(group, effect)
            for rule, reason in load_rulebook(group, effect).warnings():
                print(visible(f"warning: in {rule}, {reason}"), file=sys.stderr)
    failed = [result for result in results if not result["passed"]]
    if as_json:
        print_json({"items": results, "passed": len(results) - len(failed), "failed": len(failed)})
    else:
        for result in failed:
            print(visible("FAIL {file}: {test}: expected {expected}, got {got}".format(**result)))
        print(f"{len(results) - len(failed)} passed, {len(failed)} failed")
    if not results:
        print("warning: the files have no `tests:`", file=sys.stderr)
    sys.exit(1 if failed else 0)


def example_results(paths: Sequence[Path], default: Effect) -> list[dict[str, Any]]:
    files = load_files(paths, os.environ)
    rulebook = Rulebook(files, default)
    return [
        _outcome(rulebook, path, number, example)
        for path, file in zip(paths, files, strict=True)
        for number, example in enumerate(file.tests, 1)
    ]


def _outcome(rulebook: Rulebook, path: Path, number: int, example: Example) -> dict[str, Any]:
    found = explain(rulebook, example)
    return {
        "file": str(path),
        "test": example.name or f"test {number} ({found.subject})",
        "expected": example.expect + (f" by {example.rule}" if example.rule else ""),
        "got": f"{found.effect} by {found.rule or 'the default'}",
        "passed": found.effect == example.expect and example.rule in (None, found.rule),
    }


def run_replay(
    files: list[Path], default: str | None, access: GatewayAccess, since: str | None, as_json: bool
) -> None:
    with one_line_errors():
        rulebook = load_rulebook(*chosen(files, default, access.config))
    tally: Counter[tuple[str, str, str, str | None]] = Counter()

    async def replay(client: Client) -> None:
        with counting("events") as progress:
            async for item in client.items("GET /v1/activity", since=since, limit=1000):
                progress()
                if change := _change(rulebook, typed(item, Event)):
                    tally[change] += 1

    run(access, replay)
    columns = ("tool", "was", "would_be", "rule", "calls")
    rows = [dict(zip(columns, (*key, n), strict=True)) for key, n in tally.most_common() if key[1] != key[2]]
    unknown = sum(n for key, n in tally.items() if key[2] == "unknown")
    changed = sum(n for key, n in tally.items() if key[2] not in (key[1], "unknown"))
    if as_json:
        print_json({"calls": tally.total(), "changed": changed, "unknown": unknown, "items": rows})
        return
    print_rows(rows, columns, False, "No verdict would change.")
    print(f"\n{changed} of {tally.total()} calls would get another verdict.")
    if unknown:
        print(f"For {unknown} it is unknown: a condition reads arguments that were redacted or not recorded.")


def _change(rulebook: Rulebook, event: Event) -> tuple[str, str, str, str | None] | None:
    """The tool, its verdict then and now, and the rule now. None for an event that policy did not judge."""
    recorded = as_recorded(event)
    unjudged = event.outcome in ("invalid", "rate_limited") and event.rule is None
    if recorded is None or event.tool is None or event.type != "call" or event.tool in UNGOVERNED or unjudged:
        return None
    plan = rulebook.plan(recorded[1], recorded[0])
    held = event.decision_id or event.decided_by or event.outcome == "rate_limited"
    was = "approve" if held else "deny" if event.outcome == "denied" else "allow"
    if (verdict := rejudge(plan, msgspec.json.decode(event.arguments))) is None:
        return event.tool, was, "unknown", None
    return event.tool, was, verdict.effect, verdict.rule.name if verdict.rule else None
