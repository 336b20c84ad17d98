"""An agent that is never more than its person."""

import asyncio

import pytest

from tests.servers.puppet import tool
from tests.support.harness import ADMIN, ALICE, BOB, FAY, GUS, TOKENS
from tests.support.oauth import OAUTH, personal_key, signed_in_client, status_with
from tests.support.wire import outcome_of, receipt_of, text_of

DAY = 86400
HOLD = {"tools": ["up__echo"], "effect": "approve"}


async def groups_of(gateway, token):
    return (await gateway.get("/v1/whoami", token))["groups"]


def with_token(principal, **changes):
    return [each | changes if each["principal"] == principal else each for each in TOKENS]


@pytest.mark.every_store
async def test_a_person_makes_lists_and_revokes_only_their_own_keys(serve):
    gateway = await serve(auth=OAUTH)
    key, service = (
        await personal_key(gateway, FAY),
        await gateway.mint(principal="bot", kind="agent", owner="fay"),
    )
    who = await gateway.get("/v1/whoami", key["key"])
    assert (key["principal"], who["kind"], who["owner"], who["roles"]) == ("fay/laptop", "agent", "fay", [])
    assert (who["groups"], await groups_of(gateway, service["key"])) == (["finance"], [])
    (listed,) = (await gateway.get("/v1/me/keys", FAY))["items"]
    assert listed["id"] == key["id"] and "key" not in listed
    assert (await gateway.get("/v1/me/keys", ALICE))["items"] == []
    for token, name, status in [
        (ALICE, key, 404),
        (FAY, service, 404),
        (key["key"], key, 403),
        (FAY, key, 204),
    ]:
        assert (await gateway.rest("DELETE", f"/v1/me/keys/{name['id']}", token))[0] == status
    assert await status_with(gateway, key["key"]) == 401


@pytest.mark.parametrize(
    ("token", "body", "status", "words"),
    [
        (BOB, {"name": "a"}, 403, "for people"),
        (ALICE, {"name": "../root"}, 400, "name: use"),
        (ALICE, {"name": ""}, 400, "name: use"),
        (ALICE, {"name": "a", "expires_in": "91d"}, 400, "at most 90d"),
        (ALICE, {"name": "a", "groups": ["finance"]}, 400, "groups"),
        (ALICE, {"name": "taken"}, 409, "not your personal agent"),
    ],
)
async def test_a_personal_key_cannot_be_more_than_is_allowed(serve, token, body, status, words):
    gateway = await serve(auth=OAUTH)
    await gateway.mint(principal="alice/taken", kind="agent", owner="alice", groups=["finance"])
    got, answer = await gateway.rest("POST", "/v1/me/keys", token, json=body)
    assert got == status and words in answer["error"]["message"]


async def test_no_admin_gives_a_personal_agent_rights_of_its_own(serve):
    gateway = await serve(auth=OAUTH)
    key = await personal_key(gateway, ALICE)
    wider = {"principal": "alice/laptop", "kind": "agent", "owner": "alice", "groups": ["finance"]}
    assert (await gateway.rest("POST", "/v1/keys", json=wider))[0] == 409
    _, rotated = await gateway.rest("POST", f"/v1/keys/{key['id']}/rotate")
    await gateway.reconfigure(auth=OAUTH | {"tokens": with_token("alice", groups=["ops"])})
    assert await groups_of(gateway, rotated["key"]) == ["ops"]


@pytest.mark.every_store
async def test_personal_keys_are_bounded_in_number_and_life(serve, clock):
    gateway = await serve(auth=OAUTH | {"personal_keys": {"enabled": True, "max": 2, "life": "1d"}})
    for _ in range(4):
        making = (gateway.rest("POST", "/v1/me/keys", ALICE, json={"name": f"n{n}"}) for n in range(5))
        answers = await asyncio.gather(*making)
        assert sorted(status for status, _ in answers) == [201, 201, 409, 409, 409]
        clock.advance(DAY + 1)
    assert {await status_with(gateway, body["key"]) for status, body in answers if status == 201} == {401}
    assert len((await gateway.get("/v1/me/keys", ALICE))["items"]) == 4


async def test_personal_keys_work_only_while_they_are_turned_on(serve):
    gateway = await serve(auth=OAUTH)
    key = await personal_key(gateway, ALICE)
    await gateway.reconfigure(auth={"tokens": TOKENS})
    assert await status_with(gateway, key["key"]) == 401
    assert (await gateway.rest("POST", "/v1/me/keys", ALICE, json={"name": "a"}))[0] == 403


@pytest.mark.every_store
async def test_it_has_the_groups_of_its_persons_valid_keys_and_stops_with_the_last(
    serve, puppet, visit, clock
):
    gateway = await serve({"up": await puppet("modern")}, [HOLD], auth=OAUTH, approvals={"hold": "1ms"})
    first = await gateway.mint(principal="carol", groups=["contractors"])
    tokens = [
        (await personal_key(gateway, first["key"]))["key"],
        (await signed_in_client(gateway, await visit(gateway, first["key"]))).token,
    ]
    await gateway.mint(principal="carol", groups=["oncall"], expires_in=60)
    assert [set(await groups_of(gateway, token)) for token in tokens] == [{"contractors", "oncall"}] * 2
    clock.advance(61)
    assert [await groups_of(gateway, token) for token in tokens] == [["contractors"]] * 2

    held = [receipt_of(await gateway.wire("modern", token).call("up__echo")) for token in tokens]
    streams = [await gateway.wire("modern", token).listen() for token in tokens]
    await gateway.rest("DELETE", f"/v1/keys/{first['id']}")
    assert [await status_with(gateway, token) for token in tokens] == [401, 401]
    await asyncio.gather(gateway.until_listed_as("cancelled", *held), *(each.rest() for each in streams))


async def test_it_stops_when_its_persons_static_token_is_removed(serve):
    gateway = await serve(auth=OAUTH)
    key = (await personal_key(gateway, FAY))["key"]
    await gateway.reconfigure(auth=OAUTH | {"tokens": with_token("fay", token="a-new-value-for-fay")})
    assert await status_with(gateway, key) == 200
    await gateway.reconfigure(auth=OAUTH | {"tokens": TOKENS[:1]})
    assert await status_with(gateway, key) == 401


@pytest.mark.every_store
async def test_it_follows_its_persons_newest_token_and_stops_once_they_are_unseen(serve, provider, clock):
    gateway = await serve(auth=OAUTH | {"jwt": [provider.settings()], "owner_seen": "7d"})
    old = provider.jwt(iat=clock.now() - 100, exp=clock.now() + 5 * DAY)
    key = (await personal_key(gateway, old))["key"]
    assert await groups_of(gateway, key) == ["finance"]
    await groups_of(gateway, provider.jwt(groups=["contractors"], iat=clock.now() - 50))
    for token in (old, provider.jwt(iat=clock.now() - 90)):
        assert await groups_of(gateway, token) == ["finance"]
        assert await groups_of(gateway, key) == ["contractors"]

    clock.advance(4 * DAY)
    await groups_of(gateway, old)
    clock.advance(6 * DAY)
    assert await status_with(gateway, key) == 200
    clock.advance(2 * DAY)
    assert await status_with(gateway, key) == 401
    await groups_of(gateway, provider.jwt())
    assert await groups_of(gateway, key) == ["finance"]
    await gateway.reconfigure(
        auth=OAUTH | {"jwt": [provider.settings(issuer="https://id.example.com", secret="s" * 32)]}
    )
    assert await status_with(gateway, key) == 401


async def test_an_old_token_does_not_hide_a_return_to_its_groups(serve, provider, clock):
    gateway, now = await serve(auth=OAUTH | {"jwt": [provider.settings()]}), clock.now()
    key = (await personal_key(gateway, provider.jwt(groups=["b"], iat=now - 50)))["key"]
    for age, groups in ((90, ["b"]), (10, ["a"])):
        await groups_of(gateway, provider.jwt(groups=["a"], iat=now - age))
        assert await groups_of(gateway, key) == groups


async def test_two_tokens_that_disagree_do_not_take_turns(serve, provider):
    gateway = await serve(auth=OAUTH | {"jwt": [provider.settings()]})
    for token in [provider.jwt(groups=["a"]), provider.jwt(groups=["b"])] * 5:
        await groups_of(gateway, token)
    assert len((await gateway.get("/v1/audit", action="person.*"))["items"]) == 2


@pytest.mark.parametrize(
    ("rule", "default", "expected"),
    [
        ({"when": '"finance" in principal.groups', "effect": "deny"}, "allow", "denied"),
        ({"when": 'principal.id == "fay"', "effect": "deny"}, "allow", "denied"),
        ({"when": 'principal.id == "fay" && args.n > 1', "effect": "deny"}, "allow", "denied"),
        ({"when": 'principal.id == "fay"', "effect": "approve"}, "allow", "pending_approval"),
        ({"when": 'principal.kind == "agent"', "effect": "allow"}, "deny", "denied"),
        ({"when": 'principal.kind == "agent"', "effect": "approve"}, "allow", "pending_approval"),
        ({"when": '"approver" in principal.roles', "effect": "allow"}, "deny", "denied"),
        ({"when": 'principal.id == "fay" && args.n > 5', "effect": "deny"}, "allow", "ok"),
        ({"when": '"finance" in principal.groups', "effect": "allow"}, "deny", "ok"),
    ],
)
async def test_policy_holds_it_to_the_stricter_of_its_own_and_its_persons_verdict(
    serve, puppet, rule, default, expected
):
    up = await puppet("modern")
    gateway = await serve(
        {"up": up},
        [{"tools": ["up__*"], **rule}],
        auth=OAUTH,
        policy={"default": default},
        approvals={"hold": "1ms"},
    )
    client = gateway.wire("modern", (await personal_key(gateway, FAY))["key"])
    is_shown = "up__echo" in await client.tool_names()
    await (await client.send("tools/call", {"name": "up__echo", "arguments": {"n": 2}})).last()
    assert await gateway.outcomes() == [expected] and len(up.seen("tools/call")) == (expected == "ok")
    assert is_shown == (expected != "denied" or "args" in rule["when"])
    if expected == "pending_approval":
        assert "action__wait" in await client.tool_names()
        await gateway.decide(held := (await gateway.pending())[0], token=GUS)
        assert text_of(await client.collect(held)) == '{"n": 2}'


async def test_explain_says_when_the_persons_verdict_decides(serve, puppet):
    rule = {
        "name": "not-fay",
        "tools": ["*"],
        "when": 'principal.id == "fay" && args.n > 1',
        "effect": "deny",
    }
    gateway = await serve({"up": await puppet("modern")}, [rule], auth=OAUTH)
    await gateway.wire("modern", (await personal_key(gateway, FAY))["key"]).call("up__echo", n=2)
    ran = await gateway.cli(
        "policy", "explain", "--event", (await gateway.events())[0]["id"], "-c", gateway.file
    )
    assert "deny: decided by the rule 'not-fay'" in ran.out and "stricter for its person" in ran.out


@pytest.mark.every_store
async def test_it_counts_against_its_persons_rate_limits(serve, puppet):
    policy = {"rate_limits": [{"tools": ["*"], "calls": 2, "per": "1h"}]}
    gateway = await serve({"up": await puppet("modern")}, policy, auth=OAUTH)
    keys = [(await personal_key(gateway, ALICE, name))["key"] for name in "ab"]
    for token in (ALICE, *keys, BOB):
        await gateway.wire("modern", token).call("up__echo")
    assert await gateway.outcomes() == ["ok", "ok", "rate_limited", "ok"]


async def test_it_shares_its_persons_open_requests(serve):
    gateway = await serve(auth=OAUTH, limits={"open_requests": 1})
    first, second = [(await personal_key(gateway, ALICE, name))["key"] for name in "ab"]
    stream = await gateway.wire("modern", first).listen()
    assert [await status_with(gateway, token) for token in (second, ALICE, BOB)] == [429, 429, 200]
    stream.close()


@pytest.mark.parametrize(
    ("terms", "personal", "service"),
    [({}, 403, 200), ({"owner_may_approve": True}, 200, 200), ({"owner_may_approve": False}, 403, 403)],
)
async def test_its_person_approves_its_calls_only_if_the_rule_says_so(
    serve, puppet, terms, personal, service
):
    gateway = await serve(
        {"up": await puppet("modern")}, [HOLD | terms], auth=OAUTH, approvals={"hold": "1ms"}
    )
    keys = await personal_key(gateway, FAY), await gateway.mint(principal="bot", kind="agent", owner="fay")
    held = [receipt_of(await gateway.wire("modern", key["key"]).call("up__echo")) for key in keys]
    assert [await gateway.decide(each) for each in held] == [personal, service]


async def test_trust_that_its_person_gave_ends_once_the_rule_no_longer_lets_them(serve, puppet):
    rule = HOLD | {"earn_trust": {"after": 1}}
    gateway = await serve(
        {"up": await puppet("modern")},
        [rule | {"owner_may_approve": True}],
        auth=OAUTH,
        approvals={"hold": "1ms"},
    )
    client = gateway.wire("modern", (await personal_key(gateway, FAY))["key"])
    await gateway.decide(receipt_of(await client.call("up__echo", n=1)))
    assert text_of(await client.call("up__echo", n=2)) == '{"n": 2}'
    await gateway.reconfigure([rule])
    assert outcome_of(await client.call("up__echo", n=3)) == "pending_approval"


async def test_a_held_call_is_judged_again_with_its_persons_new_groups(serve, puppet):
    rules = [{"tools": ["*"], "when": '"contractors" in principal.groups', "effect": "deny"}, HOLD]
    gateway = await serve(
        {"up": await puppet("modern", [tool("echo")])}, rules, auth=OAUTH, approvals={"hold": "1ms"}
    )
    held = receipt_of(
        await gateway.wire("modern", (await personal_key(gateway, ALICE))["key"]).call("up__echo")
    )
    await gateway.mint(principal="alice", groups=["contractors"])
    await gateway.until_listed_as("cancelled", held)


async def test_creating_a_service_agent_says_that_it_takes_no_groups(serve, visit):
    gateway = await serve()
    ran = await gateway.cli("keys", "create", "bot", "--owner", "fay", "--json")
    page = await (await visit(gateway, ADMIN)).post(
        "/keys", do="create", principal="b", kind="agent", owner="fay"
    )
    assert ran.json["groups"] == []
    assert all("does not take the groups of fay" in text for text in (ran.err, page.text))


async def test_a_rule_against_a_role_holds_for_that_persons_agent(serve, puppet):
    rule = {"tools": ["*"], "when": '"approver" in principal.roles', "effect": "deny"}
    gateway = await serve({"up": await puppet("modern")}, [rule], auth=OAUTH)
    keys = [(await personal_key(gateway, token))["key"] for token in (FAY, ALICE)]
    assert [await gateway.wire("modern", key).tool_names() for key in keys] == [[], ["up__echo"]]


@pytest.mark.parametrize(
    ("of_agents", "of_people", "terms"),
    [
        ({"owner_may_approve": True}, {"approvers": ["security"]}, (["security"], 1, False, None)),
        ({"quorum": 2, "approvers": ["a", "b"]}, {"approvers": ["b", "c"]}, (["b"], 2, False, None)),
        ({"approvers": ["a"]}, {"quorum": 3}, (["a"], 3, False, None)),
        ({"approvers": ["a"]}, {"approvers": ["b"]}, (["b"], 1, False, None)),
        ({"earn_trust": {"after": 1}}, {}, ([], 1, False, None)),
        (*[{"earn_trust": {"after": 2}, "owner_may_approve": True}] * 2, ([], 1, True, 2)),
    ],
)
async def test_a_call_that_two_rules_hold_has_the_terms_of_both(serve, puppet, of_agents, of_people, terms):
    rules = [HOLD | of_agents | {"when": 'principal.kind == "agent"'}, HOLD | of_people]
    gateway = await serve({"up": await puppet("modern")}, rules, auth=OAUTH, approvals={"hold": "1ms"})
    held = receipt_of(
        await gateway.wire("modern", (await personal_key(gateway, FAY))["key"]).call("up__echo")
    )
    decision = await gateway.get(f"/v1/decisions/{held}")
    assert (
        tuple(decision[name] for name in ("approvers", "quorum", "owner_may_approve", "trust_after")) == terms
    )
    assert decision["status"] == "pending_approval"


@pytest.mark.every_store
async def test_a_persons_agents_share_the_bound_on_held_calls(serve, puppet):
    approvals = {"hold": "1ms", "max_pending": 1}
    gateway = await serve({"up": await puppet("modern")}, [HOLD], auth=OAUTH, approvals=approvals)
    first, second = [
        gateway.wire("modern", (await personal_key(gateway, ALICE, name))["key"]) for name in "ab"
    ]
    held = receipt_of(await first.call("up__echo"))
    assert outcome_of(await second.call("up__echo")) == "rate_limited"
    await gateway.decide(held, "deny")
    assert outcome_of(await second.call("up__echo")) == "pending_approval"


async def test_a_person_with_a_key_gets_their_providers_groups_back_once_they_are_seen_again(
    serve, provider, clock
):
    gateway = await serve(auth=OAUTH | {"jwt": [provider.settings()], "owner_seen": "7d"})
    await gateway.mint(principal="sso:ada", groups=["own"])
    key = (await personal_key(gateway, provider.jwt()))["key"]
    for _ in range(2):  # the second time, no news of the steps above is left to empty a cache
        clock.advance(8 * DAY)
        assert await groups_of(gateway, key) == ["own"]
        await groups_of(gateway, provider.jwt())
        clock.advance(1)
        assert await groups_of(gateway, key) == ["own", "finance"]


async def test_a_new_token_for_each_call_does_not_cost_a_write_each_time(
    serve, provider, store_class, monkeypatch
):
    gateway, commit, tables = await serve(auth={"jwt": [provider.settings()]}), store_class.commit, []

    def noting(store, writes, **options):
        tables.extend(getattr(write, "table", None) for write in writes)
        return commit(store, writes, **options)

    monkeypatch.setattr(store_class, "commit", noting)
    for number in range(30):
        assert await status_with(gateway, provider.jwt(jti=str(number))) == 200
    assert 1 <= tables.count("confirmations") <= 4  # the first, and one after each change that it hears of
