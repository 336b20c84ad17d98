import json

from tests.support.cli import cli, cli_process
from tests.support.processes import ROOT

SHOP = ROOT / "policies" / "demo-shop.yaml"


async def test_the_shipped_policies_pass_their_own_tests():
    files = sorted((ROOT / "policies").glob("*.yaml"))
    report = (await cli("policy", "test", *files, "--json")).json
    assert report["failed"] == 0 and {item["file"] for item in report["items"]} == set(map(str, files))


async def test_a_failing_test_is_named_and_sets_the_exit_status(tmp_path):
    (tmp_path / "p.yaml").write_text(SHOP.read_text().replace("> 100\n", "> 150\n"))
    ran = await cli("policy", "test", tmp_path / "p.yaml")
    assert (
        ran.status == 1 and "test 3 (shop__refund): expected approve by large-refunds, got allow" in ran.out
    )


async def test_a_doubtful_division_is_warned_about_wherever_the_policy_is_loaded(serve, logs, tmp_path):
    gateway = await serve(
        {}, [{"name": "mean", "tools": ["*"], "when": "args.a / args.b > 1", "effect": "deny"}]
    )
    assert "in mean, CEL's /" in (await cli("policy", "test", tmp_path / "policy.yaml")).err
    assert "warning: policy: in mean, CEL's /" in (await cli_process("check", "-c", gateway.file)).out
    assert [line["rule"] for line in logs if "double(" in line.get("reason", "")] == ["mean"]


async def test_explain_says_what_each_rule_made_of_the_call():
    ran = await cli(
        "policy", "explain", "shop__refund", "--args", '{"amount": 500}', "-c", ROOT / "gateway.example.yaml"
    )
    assert ran.out.startswith("approve: decided by the rule 'large-refunds'")
    assert "huge-refunds\tdeny\tdoes not match" in ran.out


async def test_replay_counts_changes_and_admits_what_redaction_hides(serve, puppet, tmp_path):
    gateway = await serve({"up": await puppet("modern")})
    client = await gateway.connect("modern")
    for arguments in ({"n": 1, "token": "x"}, {"n": 50, "token": "y"}, {"n": 60}):
        await client.call("up__echo", **arguments)
    rules = [
        {
            "name": "big",
            "tools": ["up__*"],
            "when": "principal.id == 'alice' && args.n > 9",
            "effect": "approve",
        },
        {"name": "secret", "tools": ["up__*"], "when": "args.token == 'x'", "effect": "deny"},
    ]
    (tmp_path / "new.yaml").write_text(json.dumps({"rules": rules}))
    by_rest = (await gateway.cli("policy", "replay", tmp_path / "new.yaml", "--since", "1h", "--json")).json
    assert (by_rest["calls"], by_rest["changed"], by_rest["unknown"]) == (3, 2, 1)
    assert by_rest["items"][0] == {
        "tool": "up__echo",
        "was": "allow",
        "would_be": "approve",
        "rule": "big",
        "calls": 2,
    }
    assert (
        await cli("policy", "replay", tmp_path / "new.yaml", "-c", gateway.file, "--json")
    ).json == by_rest
