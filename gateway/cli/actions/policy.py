"""What `mcp-gateway policy test` does."""

import os
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.json import encode

from gateway.base.escaping import visible
from gateway.cli.access import DEFAULT_CONFIG
from gateway.cli.actions.dry_run import DryRun, Given, dry_run
from gateway.cli.failures import one_line_errors
from gateway.cli.output import print_json
from gateway.policy.arguments import parse_arguments
from gateway.policy.examples import plan_of
from gateway.policy.files import load_files, load_rulebook
from gateway.policy.mistakes import likely_mistakes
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
            for rule, reason in likely_mistakes(load_rulebook(group, effect)):
                print(visible(f"warning: in {rule}, {reason}"), file=sys.stderr)
    for result in results:
        for warning in result["warnings"]:
            print(visible(f"warning: in {result['test']}, {warning}"), file=sys.stderr)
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
    plan, arguments = plan_of(rulebook, example), parse_arguments(encode(example.args))
    given = Given(example.now or datetime.now(UTC), example.labels, example.used, example.result)
    run = dry_run(rulebook, plan, example.principal.as_principal(), arguments, given)
    name = example.name or f"test {number} ({plan.subject.name})"
    expected = example.expect + (f" by {example.rule}" if example.rule else "")
    got, passed = (
        f"{run.outcome} by {run.by or 'the default'}",
        run.outcome == example.expect and example.rule in (None, run.by),
    )
    for what, wanted, found in _details(example, run) if passed else ():
        if wanted is not None and (wanted := encode(wanted, order="sorted")) != (
            found := encode(found, order="sorted")
        ):
            expected, got, passed = f"{what} {wanted.decode()}", found.decode(), False
            break
    if unknown := example.used.keys() - {budget.name for budget in plan.budgets}:
        expected, got, passed = f"the budget '{min(unknown)}' to cover it", "no such budget", False
    warnings = (
        [f"the guard '{guard}' has a service, which is not asked" for guard in run.unasked]
        if example.result is not None or example.expect == "blocked"
        else []
    )
    if example.now is None and plan.reads_now:
        warnings.append("it gives no `now`, so it may fail at another time")
    return {
        "file": str(path),
        "test": name,
        "expected": expected,
        "got": got,
        "passed": passed,
        "warnings": warnings,
    }


def _details(example: Example, run: DryRun) -> list[tuple[str, Any, Any]]:
    def names(given: Iterable[str] | None) -> list[str] | None:
        return None if given is None else sorted(set(given))

    return [
        ("the arguments", example.expect_args, run.args),
        ("the result", example.expect_result, run.result),
        ("the guards", names(example.expect_guards), names(each.guard for each in run.guards)),
        ("the labels", names(example.expect_labels), run.labels),
        ("the shadow rules", names(example.expect_shadow), names(each.rule for each in run.shadow)),
    ]
