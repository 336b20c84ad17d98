import asyncio
import json

import pytest
from playwright.async_api import expect

from gateway.base.clock import Clock
from gateway.outbound.proxies import Proxies
from gateway.policy.files import load_rulebook
from gateway.settings.document import ConfigError
from gateway.settings.loader import load_settings
from gateway.settings.slack import Slack
from gateway.slack.api import SlackApi
from gateway.slack.setup import NEEDED_SCOPES, OPTIONAL_SCOPES, examine
from tests.servers.slack import APP_TOKEN, BOT_TOKEN, CHANNEL, MANIFEST, OTHER_CHANNEL
from tests.support.browser import button, link, look_at, one_store, sign_in
from tests.support.cli import cli_process
from tests.support.harness import FAY, GUS, policy_with
from tests.support.slack import RULE


def test_the_manifest_asks_for_just_the_scopes_that_check_knows():
    known = [*NEEDED_SCOPES, *(scope for scopes in OPTIONAL_SCOPES.values() for scope in scopes)]
    assert MANIFEST["oauth_config"]["scopes"]["bot"] == known


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"app_token": None}, "slack: needs app_token"),
        ({"bot_token": APP_TOKEN, "app_token": BOT_TOKEN}, "starts with xoxb-"),
        ({"bot_token": "xoxb-for\ntests"}, "slack.bot_token: is empty, or has a space"),
        ({"signing_secret": ""}, "slack.signing_secret: is empty"),
        ({"channel": "#approvals"}, "slack.channel: expected a channel's id"),
        ({"channel": "general"}, "not its name"),
        ({"api_url": "http://slack.example.com/api/"}, "must be https://"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, change, cause):
    slack = {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN} | change
    (tmp_path / "gateway.yaml").write_text(json.dumps({"upstreams": {}, "slack": slack}))
    with pytest.raises(ConfigError, match=cause) as raised:
        load_settings(tmp_path / "gateway.yaml", {})
    assert "for-tests" not in str(raised.value)


@pytest.mark.parametrize(("written", "read"), [("CKZADNFBP", "CKZADNFBP"), (" c0123abc ", "C0123ABC")])
def test_a_channels_id_may_have_no_digit_or_be_in_lower_case(written, read):
    assert Slack(bot_token=BOT_TOKEN, app_token=APP_TOKEN, channel=written).channel == read


def test_only_a_rule_that_holds_has_a_channel(tmp_path):
    policy_with(tmp_path, [{"tools": ["*"], "effect": "deny", "channel": CHANNEL}])
    with pytest.raises(ConfigError, match="channel: applies only with"):
        load_rulebook([tmp_path / "policy.yaml"], "allow")


async def findings(slack, **changes):
    settings = Slack(**slack.settings(**changes))
    api = SlackApi(settings, Proxies(), Clock())
    try:
        found = await examine(settings, api, [CHANNEL, OTHER_CHANNEL])
    finally:
        await api.close()
    return "\n".join(found.faults), "\n".join(found.warnings)


async def test_check_verifies_the_tokens_the_scopes_and_the_channels(slack):
    assert await findings(slack) == ("", "")
    assert (await findings(slack, bot_token="xoxb-old"))[0] == "slack.bot_token: Slack says invalid_auth"
    assert "slack.app_token: Slack says invalid_auth" in (await findings(slack, app_token="xapp-old"))[0]
    for state, cause in (({"is_member": False}, "invite it"), ({"is_archived": True}, "archived")):
        slack.channels[CHANNEL] = {"id": CHANNEL, "is_ext_shared": True} | state
        faults, warnings = await findings(slack)
        assert cause in faults and "another company" in warnings
    slack.scopes -= {"chat:write", "im:history", "channels:read"}
    faults, warnings = await findings(slack)
    assert "chat:write" in faults and all(each in warnings for each in ("posted twice", "was not checked"))
    await slack.stop()
    assert "Slack cannot be asked: cannot connect" in (await findings(slack))[0]


async def test_check_looks_at_each_rules_channel_and_warns_of_a_long_hold(slack, tmp_path):
    policy = policy_with(tmp_path, [RULE | {"channel": "C0404"}, RULE | {"name": "other"}])
    configs = {"with": {"slack": slack.settings(channel=None), "approvals": {"hold": "3s"}}, "without": {}}
    for name, config in configs.items():
        (tmp_path / name).write_text(json.dumps({"upstreams": {}, "policy": policy, **config}))
    first, second = await asyncio.gather(*(cli_process("check", "-c", tmp_path / name) for name in configs))
    assert first.status == 1 and "fault: slack: the channel C0404 does not exist" in first.out
    assert slack.count("apps.connections.open") == 1 and not slack.messages  # so it took nobody's votes
    assert "no channel for other" in first.out and "server.public_url" in first.out
    assert second.status == 0 and "no `slack` section" in second.out
    assert "warning: approvals.hold: it is 20 s" in second.out and "approvals.hold" not in first.out


async def test_it_does_not_start_without_its_extra(serve_with_slack, monkeypatch):
    monkeypatch.setattr("gateway.features.slack.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="slack needs an extra"):
        await serve_with_slack()


@one_store
@pytest.mark.slow
async def test_linking_and_a_shared_quorum_in_a_browser(serve_with_slack, slack, page):
    gateway = await serve_with_slack([RULE | {"quorum": 2}])
    console = f"http://localhost:{gateway.port}/console"
    await sign_in(page, f"{console}/access", FAY)
    await link(page, "Link your Slack account").click()
    await button(page, "Get a code").click()
    command = await page.locator("#command").inner_text()
    await look_at(page, page.url, "slack-code")
    await slack.command("UFAY", command)
    await expect(button(page, "Link")).to_be_visible()  # with no reload
    await look_at(page, page.url, "slack-accept")
    await button(page, "Link").click()
    await expect(page.get_by_text("You have been linked to")).to_be_visible()
    await slack.press("UFAY", await slack.message_with(held := await gateway.hold()))
    await slack.message_with("Approved by fay")
    await button(page, "Sign out").click()
    await page.get_by_label("key or token").wait_for()
    await sign_in(page, f"{console}/decisions/{held}", GUS)
    await button(page, "Approve").click()
    await expect(page.get_by_text("approved, not collected")).to_be_visible()
    await slack.message_with("Approved by fay\nApproved by gus")
    for path, name in (("", "inbox-uncollected"), (f"/decisions/{held}", "uncollected")):
        await look_at(page, console + path, name)
