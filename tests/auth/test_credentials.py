import pytest

from gateway.auth.identities import IdentityConflict
from tests.support.harness import ALICE, BOB, TOKENS
from tests.support.wire import ERAS


async def test_a_token_resolves_to_its_principal(serve):
    who = await (await serve()).get("/v1/whoami", BOB)
    assert who == {
        "id": "bob",
        "kind": "agent",
        "owner": "alice",
        "groups": [],
        "roles": [],
        "credential": "token_3",
    }


async def test_a_minted_key_works_in_either_header_and_is_stored_hashed(serve, http, tmp_path):
    gateway = await serve()
    user = await gateway.mint(principal="carol", groups=["finance"])
    agent = await gateway.mint(principal="carols-bot", kind="agent", owner="carol")
    assert user["key"].startswith("sk-cs-") and agent["key"].startswith("sk-csa-")
    for headers in ({"x-api-key": user["key"]}, {"Authorization": f"bearer {user['key']}"}):
        async with http.get(f"{gateway.url}/v1/whoami", headers=headers) as response:
            who = await response.json()
        assert (who["id"], who["groups"], who["roles"], who["credential"]) == (
            "carol",
            ["finance"],
            [],
            user["id"],
        )
    listed = await gateway.get("/v1/keys")
    assert [key["id"] for key in listed["items"]] == [agent["id"], user["id"]]
    assert user["key"] not in str(listed)
    assert not any(
        user["key"].encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()
    )


async def test_roles_belong_to_the_credential(serve):
    gateway = await serve()
    key = (await gateway.mint(principal="root"))["key"]
    for token in (key, ALICE, BOB):
        assert (await gateway.rest("POST", "/v1/keys", token, json={"principal": "x"}))[0] == 403


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, 400, "principal"),
        ({"principal": "x", "role": "admin"}, 400, "role"),
        ({"principal": "x", "roles": ["king"]}, 400, "king"),
        ({"principal": "x\n"}, 400, "printable"),
        ({"principal": "anonymous"}, 400, "reserved"),
        ({"principal": "x", "kind": "agent", "roles": ["admin"]}, 400, "cannot hold roles"),
        ({"principal": "x", "expires_in": -1}, 400, "expires_in"),
        ({"principal": "bob"}, 409, "already an agent"),
        ({"principal": "bob", "kind": "agent", "owner": "root"}, 409, "already an agent of 'alice'"),
        ({"principal": "x", "kind": "agent", "owner": "bob"}, 409, "already an agent"),
    ],
)
async def test_an_impossible_key_is_refused(serve, body, status, cause):
    answered, reply = await (await serve()).rest("POST", "/v1/keys", json=body)
    assert answered == status and cause in reply["error"]["message"]


async def test_a_token_cannot_redefine_a_stored_principal(serve):
    await (await serve()).stop()
    with pytest.raises(IdentityConflict, match="'bob' is already an agent"):
        await serve(auth={"tokens": [{"token": "t", "principal": "bob"}]})


async def test_a_first_start_without_credentials_mints_two_keys_once(serve):
    first = await serve(auth={})
    user, agent = [
        await first.get("/v1/whoami", key) for key in (first.first_keys.user, first.first_keys.agent)
    ]
    assert (user["roles"], agent["kind"], agent["owner"]) == (["admin", "approver"], "agent", user["id"])
    await first.stop()
    second = await serve(auth={})
    assert second.first_keys is None
    assert await second.get("/v1/whoami", first.first_keys.user) == user


async def test_no_keys_are_minted_beside_configured_tokens(serve):
    assert (await serve()).first_keys is None


@pytest.mark.parametrize("era", ERAS)
async def test_anonymous_callers_get_mcp_but_no_rest(serve, puppet, era):
    gateway = await serve({"up": await puppet("modern")}, auth={"anonymous": True, "tokens": TOKENS})
    await (await gateway.connect(era, None)).call("up__echo")
    assert [(event["principal"], event["credential"]) for event in await gateway.events()] == [
        ("anonymous", None)
    ]
    assert (await gateway.rest("GET", "/v1/whoami", None))[0] == 401
    assert (await gateway.wire(era, "wrong").send("tools/list")).status == 401
