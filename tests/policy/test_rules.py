"""What the rules make of a call, with no gateway running."""

import json

import pytest

from gateway.base.principal import ANONYMOUS, Principal
from gateway.policy.files import load_rulebook
from gateway.policy.plan import Subject
from gateway.settings.document import ConfigError

ADA, BOT = Principal("ada", groups=("finance",)), Principal("bot", "agent", "ada")
REFUND = Subject("tools", "shop__refund", "shop")


@pytest.fixture
def book(tmp_path):
    def load(*rules, default="allow"):
        text = (
            rules[0]
            if isinstance(rules[0], str)
            else json.dumps({"rules": [{"tools": ["*"]} | r for r in rules]})
        )
        (tmp_path / "p.yaml").write_text(text)
        return load_rulebook([tmp_path / "p.yaml"], default)

    return load


@pytest.mark.parametrize(
    ("effects", "expected"),
    [
        (["deny?", "allow"], "deny"),
        (["allow?", "approve"], "approve"),
        (["approve?", "allow"], "approve"),
        (["approve?", "allow", "deny"], "deny"),
        (["approve?", "deny?"], "deny"),
        (["approve", "deny"], "approve"),
        (["allow", "deny"], "allow"),
        (["allow?"], "deny"),
    ],
)
def test_the_first_match_wins_and_doubt_fails_closed(book, effects, expected):
    rules = [
        {"effect": e.rstrip("?"), "when": "args.absent > 1" if "?" in e else "args.n > 1"} for e in effects
    ]
    assert book(*rules, default="deny").plan(REFUND, ADA).verdict({"n": 2}).effect == expected


def test_a_tool_is_usable_if_any_arguments_could_pass(book):
    rulebook = book(
        {"effect": "deny", "when": "args.n > 9"},
        {"effect": "approve", "when": "'finance' in principal.groups && args.n > 0"},
        {"effect": "approve", "when": "principal.id == 'anonymous' && upstream == 'shop'"},
        default="deny",
    )
    assert [rulebook.plan(REFUND, who).usable for who in (ADA, BOT, ANONYMOUS)] == [True, False, False]
    assert [rulebook.can_hold(who, None) for who in (ADA, BOT, ANONYMOUS)] == [True, False, False]


@pytest.mark.parametrize(
    "uri",
    [
        "file:///secret/a",
        "FILE:///secret/a",
        "file:///public/../secret/a",
        "file:///public/%2e%2e/%73ecret/a",
        "file:////secret/a",
        "file://localhost/secret/a",
        "file:/secret/a",
        " file:///sec\tret\\a",
    ],
)
def test_another_spelling_of_a_uri_dodges_nothing(book, uri):
    subject = Subject("resources", uri, "files", listed=False)
    denying = book({"effect": "deny", "resources": ["file:///secret/*"]})
    allowing = book({"effect": "allow", "resources": ["file:///public/*"]}, default="deny")
    assert not denying.plan(subject, ADA).usable and not allowing.plan(subject, ADA).usable
    assert allowing.plan(subject._replace(name="file:///public/a%20b?v=1"), ADA).usable


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("effect: allow\n    when: args.n >", r":4: rules\[0\].when: Syntax error.* column 9"),
        ("effect: allow\n    when: arg.n > 1", ":4: .*undeclared reference to 'arg.n'"),
        (
            "effect: allow\n    when: tool.readonly",
            ":4: .*'tool' has no 'readonly'; use one of: name, read_only",
        ),
        ("effect: allow\n    when: args.n * 1.2 > 100", ":4: .*write both as fractions, as in 100.0"),
        ("effect: allow\n    when: args.n" + " + 1" * 40 + " > 0", ":4: .*is nested too deeply"),
        ("effect: allow\n    when: upstream", ":4: .*must be true or false"),
        ("effect: allow\n    name: a\u200db", ":4: .*name: .*none invisible"),
        ("effect: aprove", ":3: .*did you mean 'approve'"),
        ("effect: allow\n    quorum: 2", ":4: .*applies only with 'effect: approve'"),
        ("effect: approve\n    prompts: [a]", ":3: .*only tools can be held"),
        ("effect: approve\n    earn_trust: {after: 0}", ":4: .*earn_trust.after"),
        ("effect: allow\ntests:\n  - {tool: a, expect: allow, args: &a {b: *a}}", "holds too many values"),
    ],
)
def test_a_bad_file_is_refused_with_line_and_cause(book, rule, expected):
    with pytest.raises(ConfigError, match=f"p.yaml.*{expected}"):
        book(f"rules:\n  - tools: [a]\n    {rule}\n")


@pytest.mark.parametrize(
    ("effect", "glob", "uri", "matches"),
    [
        ("deny", "file:///My%20Docs/*", "file:///x/../My Docs/a", True),
        ("deny", "db://t?view=secret", "db://t", False),
        ("allow", "file:///My%20Docs/*", "file:///My%20Docs/a", True),
        ("allow", "db://t?view=*", "db://t?view=a", True),
        ("allow", "web://fetch/https://a.test/*", "web://fetch/https://a.test/b", True),
    ],
)
def test_a_glob_is_resolved_as_a_uri_is(book, effect, glob, uri, matches):
    plan = book({"effect": effect, "resources": [glob]}).plan(
        Subject("resources", uri, "files", listed=False), ADA
    )
    assert (plan.verdict({}).rule is not None) == matches
