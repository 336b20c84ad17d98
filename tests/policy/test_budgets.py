import asyncio
from collections import Counter

import pytest
from aiohttp import web

from gateway.approvals.checks import ApprovalChecks
from tests.servers.puppet import Failure, text
from tests.support.guards import details_of
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS
from tests.support.oauth import OAUTH, personal_key
from tests.support.wire import ASKABLE, outcome_of, receipt_of, text_of

REFUNDS = {"name": "refunds", "tools": ["up__*"], "cost": "args.n", "limit": 100, "per": "1d"}
HOLD = {"name": "big", "tools": ["up__*"], "when": "args.n > 50", "effect": "approve"}


@pytest.fixture
def budgeted(serve, puppet):
    async def start(rules=(), more=(), config=None, **terms):
        up, policy = await puppet("modern"), {"budgets": [REFUNDS | terms, *more], "rules": rules}
        gateway = await serve({"up": up}, policy, approvals={"hold": "1ms"}, **config or {})
        gateway.server, gateway.client = up, gateway.wire("modern", capabilities=ASKABLE)
        return gateway

    return start


async def outcome(client, n, **more):
    result = await client.call("up__echo", n=n, **more)
    return outcome_of(result) if result.get("isError") else "ok"


async def used(gateway, token=ADMIN):
    return {
        (each["budget"], each["holder"]): each["used"]
        for each in (await gateway.get("/v1/budgets", token))["items"]
    }


@pytest.mark.every_store
async def test_decimal_amounts_add_up_exactly_and_the_refusal_says_what_is_left(budgeted, clock):
    gateway = await budgeted(cost="args.n * 3", limit="60.27")
    assert await used(gateway) == {("refunds", None): "0"}
    assert [await outcome(gateway.client, n) for n in (19.99, 0.2)] == ["ok", "over_budget"]
    refused, (use,) = await gateway.client.call("up__echo", n=1), (await gateway.get("/v1/budgets"))["items"]
    assert (
        details_of(refused)["left"] == use["left"] == "0.3"
        and details_of(refused)["renews_at"] == use["renews_at"]
    )
    assert f"has 0.3 of 60.27 left, and renews at {use['renews_at'][:10]}" in text_of(refused)
    assert [await outcome(gateway.client, n) for n in (0.1, 1e-12, 0)] == ["ok", "over_budget", "ok"]
    assert [(e["outcome"], e["ran"]) for e in await gateway.events() if e["code"]] == [("denied", "no")] * 3
    clock.advance(86400)
    assert (
        await outcome(gateway.client, 20) == "ok"
        and "refunds\tprincipal\talice\t60" in (await gateway.cli("budgets")).out
    )


@pytest.mark.slow
async def test_it_holds_exactly_under_concurrency_on_two_replicas(replicas, puppet):
    up = await puppet("modern")
    cluster = await replicas(
        {"up": {"url": up.url}}, rules={"budgets": [REFUNDS | {"limit": 4, "by": "all"}]}
    )
    clients = [cluster.wire("modern", token) for token in (ALICE, BOB, FAY)]
    outcomes = await asyncio.gather(*(outcome(client, n) for client in clients for n in [0.1, 5] * 20))
    assert Counter(outcomes) == {"ok": 40, "over_budget": 80} and len(up.seen("tools/call")) == 40
    assert await used(cluster) == {("refunds", None): "4"}


async def test_a_cost_that_is_negative_or_unreadable_is_over(budgeted):
    gateway = await budgeted()
    for n in (-1, "5", None, True, 1e300, [1]):
        assert await outcome(gateway.client, n) == "over_budget"
    assert await outcome(gateway.client, 1, N=500) == "over_budget" and not gateway.server.seen("tools/call")


async def test_a_call_is_charged_to_all_of_its_budgets_or_to_none(budgeted):
    gateway = await budgeted(more=[{"name": "calls", "tools": ["*"], "limit": 1, "per": "1h"}])
    assert [await outcome(gateway.client, n) for n in (200, 10, 10)] == ["over_budget", "ok", "over_budget"]
    assert await used(gateway) == {("refunds", "alice"): "10", ("calls", "alice"): "1"}


@pytest.mark.parametrize(
    ("by", "everyone", "bobs"),
    [
        ("principal", {"alice": "3", "bob": "4", "fay": "8"}, "bob"),
        ("owner", {"alice": "7", "fay": "8"}, "alice"),
        ("all", {None: "15"}, None),
    ],
)
async def test_whose_budget_it_is_and_who_sees_that(budgeted, by, everyone, bobs):
    gateway = await budgeted(by=by, config={"auth": OAUTH})
    for n, token in ((1, ALICE), (2, (await personal_key(gateway, ALICE))["key"]), (4, BOB), (8, FAY)):
        await outcome(gateway.wire("modern", token), n)
    seen = [
        {holder: n for (_, holder), n in (await used(gateway, token)).items()}
        for token in (ADMIN, ALICE, BOB)
    ]
    assert seen == [everyone, {k: n for k, n in everyone.items() if k != "fay"}, {bobs: everyone[bobs]}]


@pytest.mark.every_store
async def test_a_cost_is_given_back_only_if_the_call_certainly_did_not_run(budgeted):
    def fails(turn):
        raise Failure(-32000)

    gateway = await budgeted()
    for n, gateway.server.on["tools/call"] in (
        (1, lambda _: text("no", isError=True)),
        (2, fails),
        (4, lambda _: web.Response(status=429)),
        (8, lambda _: web.Response(status=500)),
    ):
        await (await gateway.client.send("tools/call", {"name": "up__echo", "arguments": {"n": n}})).last()
    await gateway.client.error("tools/call", name="up__echo", arguments={"n": 16}, requestState="made up")
    assert await used(gateway) == {("refunds", "alice"): "11"}


@pytest.mark.parametrize("state", [{}, {"requestState": "s"}])
async def test_a_call_with_a_question_is_charged_once_and_a_repeated_answer_again(budgeted, state):
    gateway = await budgeted()
    asking = {"resultType": "input_required", "inputRequests": {"q": {"method": "roots/list"}}, **state}
    gateway.server.on["tools/call"] = lambda turn: text("done") if "inputResponses" in turn.params else asking
    asked = await gateway.client.call("up__echo", n=40)
    answer = {"inputResponses": {"q": {"roots": []}}} | {key: asked[key] for key in state}
    for expected in ("40", "80"):
        await gateway.client.result("tools/call", name="up__echo", arguments={"n": 40}, **answer)
        assert await used(gateway) == {("refunds", "alice"): expected}


@pytest.mark.every_store
async def test_a_held_call_is_charged_when_it_runs_and_keeps_its_approval_until_there_is_room(
    budgeted, clock
):
    gateway = await budgeted([HOLD], per="10m")
    first, second = [receipt_of(await gateway.client.call("up__echo", n=n)) for n in (60, 70)]
    assert [await gateway.decide(held) for held in (first, second)] == [200, 200]
    await gateway.client.collect(first)
    (quote,) = (await gateway.get(f"/v1/decisions/{second}", FAY))["budgets"]
    refused = await gateway.client.collect(second)
    assert (outcome_of(refused), quote["cost"]) == (
        "over_budget",
        "70",
    ) and "approval lasts until" in text_of(refused)
    assert [details_of(refused)[key] for key in ("left", "renews_at")] == [quote["left"], quote["renews_at"]]
    assert [await outcome(gateway.client, n) for n in (60, 80)] == [
        "ok",
        "over_budget",
    ]  # a replay; nobody is asked
    clock.advance(600)
    await gateway.client.collect(second)
    assert await used(gateway) == {("refunds", "alice"): "70"} and len(gateway.server.seen("tools/call")) == 2


@pytest.mark.every_store
async def test_calls_beyond_it_can_be_held_for_its_own_approvers(budgeted):
    gateway = await budgeted(over="approve", approvers=["finance"])
    assert "action__wait" in await gateway.client.tool_names()
    outcomes = await asyncio.gather(*(outcome(gateway.client, 40, order=order) for order in range(4)))
    assert Counter(outcomes) == {"ok": 2, "pending_approval": 2}
    decision = await gateway.get(f"/v1/decisions/{(await gateway.pending())[0]}")
    assert decision["rule"] == "refunds" and "has 20 of 100 left" in decision["reason"]
    assert [await gateway.decide(decision["id"], token=token) for token in (GUS, FAY)] == [403, 200]
    await gateway.client.collect(decision["id"])
    assert await used(gateway) == {("refunds", "alice"): "120"}


async def test_neither_an_approval_given_while_there_was_room_nor_trust_goes_over(budgeted):
    gateway = await budgeted([HOLD | {"earn_trust": {"after": 1}}], over="approve", quorum=2)
    await gateway.decide(held := receipt_of(await gateway.client.call("up__echo", n=60)))
    await outcome(gateway.client, 50)
    assert outcome_of(await gateway.client.collect(held)) == "cancelled"
    again = await gateway.get(f"/v1/decisions/{receipt_of(await gateway.client.call('up__echo', n=60))}")
    assert (again["rule"], again["quorum"], again["budgets"][0]["over"]) == ("big", 2, True)
    assert [await gateway.decide(again["id"], token=token) for token in (FAY, GUS)] == [200, 200]
    await gateway.client.collect(again["id"])
    assert await used(gateway) == {("refunds", "alice"): "110"}


async def test_a_new_limit_keeps_the_use(budgeted):
    gateway = await budgeted()
    await outcome(gateway.client, 90)
    await gateway.reconfigure({"budgets": [REFUNDS | {"limit": 120}]})
    assert [await outcome(gateway.client, n) for n in (31, 30)] == ["over_budget", "ok"]


async def test_a_trusted_call_that_has_paid_can_answer_its_question(budgeted):
    gateway = await budgeted([HOLD | {"when": None, "earn_trust": {"after": 1}}], over="approve")
    await gateway.decide(receipt_of(await gateway.client.call("up__echo", n=1)))
    asking = {
        "resultType": "input_required",
        "inputRequests": {"q": {"method": "roots/list"}},
        "requestState": "s",
    }
    gateway.server.on["tools/call"] = lambda turn: text("done") if "requestState" in turn.params else asking
    call = {"name": "up__echo", "arguments": {"n": 60}}
    assert (
        text_of((await gateway.client.converse("tools/call", call, lambda _: {"roots": []}))["result"])
        == "done"
    )


async def test_answers_without_the_questions_state_are_a_new_call(budgeted):
    gateway = await budgeted([HOLD])
    gateway.server.on["tools/call"] = lambda _: {"resultType": "input_required", "requestState": "s"}
    await gateway.client.call("up__echo", n=50)
    for n, code in ((50, None), (50, "over_budget"), (60, "over_budget")):
        result = await gateway.client.result(
            "tools/call", name="up__echo", arguments={"n": n}, inputResponses={}
        )
        assert (outcome_of(result) if code else result.get("isError")) == code


@pytest.mark.parametrize("asks", [False, True])
async def test_a_request_that_loses_the_race_to_collect_does_not_cancel_the_call(budgeted, monkeypatch, asks):
    async def overtaken(*arguments):
        if not has_arrived.is_set():
            has_arrived.set()
            await may_go_on.wait()
        await check(*arguments)

    gateway = await budgeted([HOLD], over="approve")
    question = {"resultType": "input_required", "inputRequests": {"q": {"method": "roots/list"}}}
    gateway.server.on["tools/call"] = lambda _: question if asks else text("done")
    await gateway.decide(held := receipt_of(await gateway.client.call("up__echo", n=60)))
    check, has_arrived, may_go_on = ApprovalChecks._check_budgets, asyncio.Event(), asyncio.Event()
    monkeypatch.setattr(ApprovalChecks, "_check_budgets", overtaken)
    late = asyncio.create_task(gateway.client.collect(held))
    await has_arrived.wait()
    await gateway.client.collect(held)
    may_go_on.set()
    await late
    assert await gateway.status(held) == ("awaiting_input" if asks else "completed")
    assert len(gateway.server.seen("tools/call")) == 1
