"""`policy test`, `explain` and `replay` with guards, labels, budgets, shadow rules and the time."""

import json

import pytest

from tests.servers.puppet import tool
from tests.support.cli import cli
from tests.support.guards import CARD, MASKED_CARD, guard
from tests.support.harness import BOB

POLICY = {
    "guards": [
        guard(check=["arguments", "results"]),
        guard(name="staff", check=["arguments"], patterns=["EMP-1"], action="block"),
    ],
    "labels": [{"tools": ["up__fetch"], "add": "untrusted", "for": "10m"}],
    "budgets": [{"name": "refunds", "tools": ["up__refund"], "cost": "args.n", "limit": 100, "per": "1h"}],
    "rules": [
        {"name": "trial", "tools": ["up__fetch"], "effect": "deny", "mode": "shadow"},
        {"name": "out", "tools": ["up__send"], "when": "'untrusted' in labels", "effect": "approve"},
        {"name": "old", "tools": ["up__send"], "when": "now.getFullYear() < 2000", "effect": "confirm"},
    ],
}
SEND, FETCH = {"tool": "up__send", "now": "2030-01-01T00:00:00Z"}, {"tool": "up__fetch", "expect": "allow"}
RIGHT = [
    SEND | {"labels": ["untrusted"], "expect": "approve"},
    SEND | {"now": "1999-01-01T00:00:00Z", "principal": {"kind": "agent", "owner": "a"}, "expect": "confirm"},
    SEND | {"args": {"a": "EMP-1"}, "expect": "blocked", "rule": "staff"},
    FETCH | {"args": {"a": CARD}, "expect_args": {"a": MASKED_CARD}, "expect_guards": ["g"]},
    FETCH | {"result": {"structuredContent": [CARD]}, "expect_result": {"structuredContent": [MASKED_CARD]}},
    FETCH | {"expect_labels": ["untrusted"], "expect_shadow": ["trial"]},
    {"tool": "up__refund", "args": {"n": 11}, "used": {"refunds": 90}, "expect": "over_budget"},
]
WRONG = [
    FETCH | {"result": CARD, "expect_result": CARD},
    *(FETCH | wrong for wrong in ({"expect_labels": []}, {"expect_shadow": []}, {"expect_guards": ["g"]})),
    FETCH | {"used": {"refnds": 1}},
]


@pytest.fixture
def written(tmp_path):
    def write(policy):
        (tmp_path / "p.yaml").write_text(json.dumps(policy))
        return tmp_path / "p.yaml"

    return write


async def test_a_files_tests_pass_and_fail_as_they_should(written):
    ran = await cli("policy", "test", written(POLICY | {"tests": RIGHT + WRONG}), "--json")
    assert [item["passed"] for item in json.loads(ran.out)["items"]] == [True] * len(RIGHT) + [False] * len(
        WRONG
    )


async def test_likely_mistakes_are_warned_about(written):
    ran = await cli(
        "policy",
        "test",
        written({"rules": POLICY["rules"], "tests": [{"tool": "up__send", "expect": "allow"}]}),
    )
    assert "in out, no entry of `labels` adds 'untrusted'" in ran.err and "gives no `now`" in ran.err


@pytest.mark.parametrize(
    ("first", "second", "is_warned_of"),
    [
        ({"tools": ["*"]}, {"tools": ["up__*"], "when": "args.n > 1"}, True),
        ({"tools": ["up__*"]}, {"tools": ["up__a?", "up__b"], "mode": "shadow"}, True),
        ({"tools": ["up__a"], "resources": ["*"]}, {"tools": ["up__a"], "resources": ["file:///*"]}, True),
        ({"tools": ["up__*"]}, {"tools": ["up__a", "other__a"]}, False),
        ({"tools": ["up__?"]}, {"tools": ["up__*"]}, False),
        ({"tools": ["*"]}, {"tools": ["up__a"], "prompts": ["up__a"]}, False),
        ({"tools": ["*"], "when": "tool.read_only"}, {"tools": ["up__a"]}, False),
        ({"tools": ["*"], "mode": "shadow"}, {"tools": ["up__a"]}, False),
        ({"tools": ["*"]}, {"tools": ["up__a"], "mode": "tighten"}, False),
    ],
)
async def test_a_rule_that_no_call_reaches_is_warned_about(written, first, second, is_warned_of):
    rules = [{"name": "wide", "effect": "allow"} | first, {"name": "late", "effect": "deny"} | second]
    ran = await cli(
        "policy", "test", written({"rules": rules, "tests": [{"tool": "a__b", "expect": "allow"}]})
    )
    assert ("in late, 'wide' is tried first" in ran.err) == is_warned_of


@pytest.mark.parametrize(
    ("key", "entry", "words"),
    [
        ("guards", {}, "needs one of"),
        ("guards", {"find": ["card"], "max_bytes": 999}, "needs one of"),
        ("guards", {"find": ["cards"]}, "did you mean 'card'"),
        ("guards", {"patterns": ["(?<=a)b"]}, "patterns[0]: is not a usable RE2"),
        ("guards", {"patterns": ["a*"]}, "where there is no text"),
        ("guards", {"find": ["card"], "on_error": "allow"}, "only with url"),
        ("guards", {"url": "scan.internal"}, "expected a URL"),
        ("labels", {"add": "two words"}, "one word"),
        ("labels", {"add": "a", "when": "'a' in labels"}, "cannot read now or labels"),
        ("budgets", {"per": "1d", "limit": "1,000"}, "expected a number such as"),
        ("budgets", {"per": "1d", "limit": "NaN"}, "must be from 0"),
        ("budgets", {"per": "1d", "limit": 1, "cost": "args.n > 1"}, "must be a number"),
        ("budgets", {"per": "1d", "limit": 1, "quorum": 2}, "only with 'over: approve'"),
    ],
)
async def test_a_mistake_is_named(written, key, entry, words):
    ran = await cli("policy", "test", written({key: [{"tools": ["*"], **entry}]}))
    assert ran.status == 1 and words in ran.err


async def test_explain(written):
    async def explained(*arguments):
        return (await cli("policy", "explain", "-f", written(POLICY), *arguments)).out

    assert (await explained("up__send", "--label", "untrusted")).startswith(
        "approve: decided by the rule 'out'"
    )
    assert "rule 'old'" in await explained("up__send", "--now", "1999-01-01T00:00:00Z")
    over = await explained("up__refund", "--args", '{"n": 11}', "--used", "refunds=90")
    assert over.startswith("over_budget: decided by 'refunds'") and "has 10 of 100 left" in over
    fetched = await explained("up__fetch", "--result", CARD)
    for words in (
        f"would get: {MASKED_CARD}",
        "gives the labels: untrusted",
        "trial\tdeny\tmatches\tit is a shadow",
    ):
        assert words in fetched


async def test_replay_foresees_what_the_policy_then_does(serve, puppet, written, clock):
    async def work():
        client = gateway.wire("modern", BOB)
        for name, arguments in [("send", {}), ("fetch", {}), ("send", {"n": 1}), ("send", {"a": "EMP-1"})]:
            await client.call(f"up__{name}", **arguments)
        clock.advance(601)
        for name, n in [("send", 2), ("refund", 60), ("refund", 60), ("refund", 40)]:
            await client.call(f"up__{name}", n=n)
        clock.advance(3600)

    up = await puppet("modern", [tool(name) for name in ("fetch", "send", "refund")])
    gateway = await serve({"up": up}, [{"tools": ["*"], "effect": "allow"}], approvals={"hold": "1ms"})
    await work()
    report = (await gateway.cli("policy", "replay", written(POLICY), "--json")).json
    changes = [(row["would_be"], row["rule"], row["calls"]) for row in report["items"]]
    assert changes == [("approve", "out", 1), ("blocked", "staff", 1), ("over_budget", "refunds", 1)]
    assert report["shadow"] == [{"tool": "up__fetch", "rule": "trial", "effect": "deny", "calls": 1}]
    await gateway.reconfigure(POLICY)
    await work()
    refused = [event for event in await gateway.events() if event["code"]]
    assert [event["code"] for event in refused] == ["pending_approval", "blocked", "over_budget"]
    again = await cli("policy", "explain", "--event", refused[0]["id"], "-c", gateway.file, "--json")
    assert again.json["rule"] == "out"


async def test_replay_forgets_the_old_policys_labels_and_charges_what_it_newly_allows(
    serve, puppet, written, clock
):
    rules = [
        {"tools": ["up__refund"], "when": "'untrusted' in labels", "effect": "deny"},
        {"tools": ["up__send"], "effect": "confirm"},
    ]
    up = await puppet("modern", [tool(name) for name in ("fetch", "send", "refund")])
    gateway = await serve({"up": up}, {"rules": rules, "labels": POLICY["labels"]}, approvals={"hold": "1ms"})
    for name in ("fetch", "refund", "refund", "send"):
        await gateway.wire("modern", BOB).call(f"up__{name}", n=60)
        clock.advance(120)
    candidate = {
        "rules": rules,
        "labels": [POLICY["labels"][0] | {"for": "1m"}],
        "budgets": POLICY["budgets"],
    }
    rows = (await gateway.cli("policy", "replay", written(candidate), "--json")).json["items"]
    assert [(row["was"], row["would_be"]) for row in rows] == [("deny", "allow"), ("deny", "over_budget")]


async def test_explain_shows_where_the_search_ends_beside_a_rule_that_tightens(written):
    rules = [{"tools": ["*"], "effect": effect} for effect in ("allow", "deny")]
    file = written({"rules": [*rules, {"tools": ["*"], "effect": "approve", "mode": "tighten"}]})
    found = (await cli("policy", "explain", "-f", file, "up__a", "--json")).json["rules"]
    assert [each["outcome"] for each in found] == ["decides", "matches", "not reached"]
