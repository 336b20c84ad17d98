"""What one condition makes of a call's arguments."""

import json

import pytest

from gateway.base.principal import Principal
from gateway.policy.arguments import parse_arguments
from gateway.policy.conditions import Unknown, compiled
from gateway.policy.plan import Subject

FACTS = Subject("tools", "shop__refund", "shop").facts(Principal("ada", groups=("finance",)))


@pytest.mark.parametrize(
    ("when", "arguments", "expected"),
    [
        ("args.amount > 100", '{"amount": 100.5}', True),
        (
            "args.amount > 100",
            '{"amount": 100, "note": "a\\u0000", "Note": 1, "id": 1234567890123456789012345}',
            False,
        ),
        ("args.amount > 100", '{"amount": 1234567890123456789012345}', True),
        ("args.amount > 100", '{"amount": 1e999}', True),
        ("args.amount > 100", '{"amount": "500"}', None),
        ("args.amount > 100", '{"amount": true}', None),
        ("args.amount > 100", '{"amount": [500]}', None),
        ("args.amount > 100", "{}", None),
        ("args.amount > 100", '{"amount": 1, "Amount": 500}', None),
        ("has(args.amount) && args.amount > 100", '{"AMOUNT": 500}', None),
        ("has(args.amount) && args.amount > 100", "{}", False),
        ("'kind' in args", '{"\\u212aind": 1}', None),
        ("args.items.exists(i, i.price > 9)", '{"items": [{"price": 1, "Price": 10}]}', None),
        ("args['dry-run'] == false", '{"dry-run": false}', True),
        ("args['dry-run'] == false", '{"dry-run": 0}', None),
        ("args.force == true", '{"force": "true"}', None),
        ("true == args.a.force", '{"a": {"force": 1}}', None),
        ("args.env != 'prod'", '{"env": ["prod"]}', None),
        ("args.id in [1, 2]", '{"id": "1"}', None),
        ("args.id == 1 || args.id == 'one'", '{"id": "two"}', False),
        ("args.path.endsWith('.txt')", '{"path": "a.txt\\u0000.sh"}', None),
        ("args.path.lowerAscii().contains('args.x')", '{"path": "ARGS.X"}', True),
        ("args.exists(k, k == 'x')", '{"x": 1}', True),
        ("args.size() == 2 && args.a == 1", '{"a": 1, "b": 2}', True),
        ("args.items[0].id == 7", '{"items": [{"id": "7"}]}', None),
        ("(args.force) == true", '{"force": "true"}', None),
        ("args.id in [1, // one\n null]", '{"id": "1"}', None),
        ("args.id != null", '{"id": "1"}', True),
        ("principal.id != 'x' && args.path.endsWith('.env')", '{"path": "a", "Env": 1, "ID": 2}', False),
        ("args.flag", '{"flag": "false"}', None),
        ("args.list.all(n, n > 0)", json.dumps({"list": [1] * 15_000}), None),
        # However it is written.
        (
            "args.src.contains('''don't''') || has(args.force) || args.src == 'y'",
            '{"src": "x", "force": true}',
            True,
        ),
        (
            "args.src.contains(r'\\d') || has(args.force) || args.src == 'y'",
            '{"src": "x", "force": true}',
            True,
        ),
        ('args.url == """a"//b""" || has(args.force)', '{"url": "x", "force": true}', True),
        ("args[ 'env' ] == 'prod'", '{"env": ["prod"]}', None),
        ("args.env == r'prod'", '{"env": ["prod"]}', None),
        ("args['\\x65nv'] == 'prod'", '{"env": 1}', None),
        ("args.`dry-run` == false", '{"dry-run": 0}', None),
        ("has(args.`dry-run`)", '{"Dry-Run": true}', None),
        ("(args).force == true", '{"force": "true"}', None),
        (".args.force == true", '{"force": "true"}', None),
        ("args.id == 0x10", '{"id": "16"}', None),
        ("args.id == .5", '{"id": ".5"}', None),
        ("args.ids[0u] == 7", '{"ids": ["7"]}', None),
        ("args.id in {7: 'a'}", '{"id": "7"}', None),
        ("7 in args.ids", '{"ids": ["7"]}', None),
        ("7 in args.ids", '{"ids": [8, 7.0, null]}', True),
        ("args.scopes == ['admin']", '{"scopes": "admin"}', None),
        ("args.options == {'force': true}", '{"options": {"force": 1}}', None),
        ("args.options == {'force': true}", '{"options": {"Force": true}}', None),
        ("args.exists(key, key == 'force')", '{"Force": true}', None),
        ("(args.a ? args.b : args.c).force", '{"a": true, "b": {"force": false, "Force": true}}', None),
        ("args.ID == 1 && args.a.id == 2", '{"ID": 1, "a": {"id": 1, "ID": 2}}', None),
        ("[1].exists(args, args == .args.n)", '{"n": 1}', True),
        ("has(args.force)", '{"force\\u0000": true}', None),
        ("(has(args.force) ? args.force : false) == true", '{"force": "true"}', None),
        ("dyn(args.force) == true", '{"force": "true"}', None),
        ("args.env in ['prod'] + ['live']", '{"env": ["prod"]}', None),
        ("'7' in args.ids", '{"ids": [7]}', None),
        ("'--force' in args.words", '{"words": ["-n", 5]}', False),
        ("['force', 'hard'].exists(key, key in args)", '{"Force": true}', None),
        ("args.items.exists(item, item == {'force': true})", '{"items": [{"Force": true}]}', None),
        ("args.ids[1e400] == 7", '{"ids": [7]}', None),
        # What is computed from an argument is not that argument.
        ("size(args.to) == 0", '{"to": ["a"]}', False),
        ("0 == size(args.to)", '{"to": []}', True),
        ('string(args.id) == "7"', '{"id": 7}', True),
        ("int(args.s) == 5", '{"s": "5"}', True),
        ("has(args.x) == true", '{"x": "a"}', True),
        ("size(args.to) in [1, 2]", '{"to": "ab"}', True),
        ("args.name == 'a'.size()", '{"name": 1}', True),
        ("args.id in ['a', args.other]", '{"id": 1, "other": 1}', True),
        ("args.tools.exists(tool, tool.risky)", '{"tools": [{"risky": true}]}', True),
        ("args.rows.exists(args, args.n == 1)", '{"rows": [{"n": 1}], "n": "x"}', True),
        ("args.order.id == 7", '{"order": {"id": 7, "lines": [{"ID": 1}]}, "ID": 2}', True),
        ("'force' in args", '{"note": "\\u0000"}', False),
        # Whole numbers and fractions mix.
        ("args.price * args.qty > 1000", '{"price": 19.99, "qty": 2}', False),
        ("args.price * args.qty > 1000", '{"price": 2, "qty": 500.5}', True),
        ("args.price * 1.2 > 1000.0", '{"price": 900}', True),
        ("args.a + 1 - args.b == 0", '{"a": 0.5, "b": 1.5}', True),
        ("args.price * args.qty > 1000", '{"price": "19.99", "qty": 2}', None),
        ("args.price * args.qty > 1000", '{"price": 19.99, "qty": true}', None),
        ("args.price * args.qty > 1000", '{"price": 4611686018427387904, "qty": 4}', None),
        ("args.n / 100 == 5", '{"n": 550.0}', None),
        ("double(args.total) / double(args.count) > 10.0", '{"total": 21, "count": 2}', True),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_condition_is_true_false_or_unknown(when, arguments, expected):
    outcome = compiled(when).evaluate(FACTS, parse_arguments(arguments.encode()))
    assert (None if isinstance(outcome, Unknown) else outcome) is expected


@pytest.mark.parametrize(
    ("when", "warned"),
    [
        ("args.total / args.count > 10", True),
        ("args.cents / 100.0 > 5.0", True),
        ("args.lines.exists(line, line.price * 2 / 3 > 10)", True),
        ("double(args.total) / double(args.count) > 10.0", False),
        ("args.cents * 1.0 / 100.0 > 5.0", False),
        ("int(args.n) / 2 == size(args.path) && args.path == 'a / b'", False),
    ],
)
def test_a_division_that_depends_on_how_a_number_is_written_is_warned_about(when, warned):
    assert ("double(" in (compiled(when).warning or "")) is warned


@pytest.mark.parametrize(
    ("when", "reads_principal", "keys"),
    [
        ("args.principal == 'principal' // principal.id", False, {"principal"}),
        ("args.users.exists(principal, principal.name == args['to'])", False, {"users", "to"}),
        ("principal['id'] in args", True, None),
    ],
)
def test_only_code_counts_as_read(when, reads_principal, keys):
    assert (compiled(when).reads_principal, compiled(when).keys) == (reads_principal, keys)


def test_the_reason_names_a_missing_key_only_if_the_condition_spells_it():
    assert compiled("args['dry-run']").evaluate(FACTS, {}).why == "there is no 'dry-run'"
    assert "hunter2" not in compiled("args[args.password]").evaluate(FACTS, {"password": "hunter2"}).why
