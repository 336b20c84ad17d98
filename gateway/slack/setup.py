"""What `mcp-gateway check` finds out about the app."""

from collections.abc import Iterable

from msgspec import Struct

from gateway.settings.slack import Slack
from gateway.slack.api import SlackApi, SlackError

NEEDED_SCOPES = ("chat:write", "commands")
# The others in the manifest, by what goes without them.
OPTIONAL_SCOPES = {
    "`check` cannot look at a channel": ("channels:read", "groups:read"),
    "a message whose answer is lost may be posted twice": (
        "channels:history",
        "groups:history",
        "im:history",
        "im:write",
    ),
}


class Findings(Struct):
    faults: list[str] = []
    warnings: list[str] = []


async def examine(settings: Slack, api: SlackApi, channels: Iterable[str]) -> Findings:
    """It posts nothing, and opens no socket."""
    found = Findings()
    try:
        bot = await api.bot()
    except SlackError as error:
        return Findings([f"slack.bot_token: {_in_words(error)}"])
    if bot.bot_id is None:
        found.faults.append("slack.bot_token: it is a user's; take the Bot User OAuth Token")
    if bot.scopes is None:
        found.warnings.append("slack.bot_token: Slack did not say which scopes it has")
    else:
        if lacking := _lacking(NEEDED_SCOPES, bot.scopes):
            found.faults.append(f"{lacking}; add them from the manifest, and install the app again")
        for loss, scopes in OPTIONAL_SCOPES.items():
            found.warnings += [f"{lacking}, so {loss}"] if (lacking := _lacking(scopes, bot.scopes)) else []
    if settings.app_token is not None:
        try:
            await api.socket_url()
        except SlackError as error:
            found.faults.append(f"slack.app_token: {_in_words(error)}; it needs the scope connections:write")
    for channel in dict.fromkeys(channels):
        await _examine_channel(api, channel, found)
    return found


async def _examine_channel(api: SlackApi, name: str, found: Findings) -> None:
    about = f"slack: the channel {name}"
    try:
        channel = await api.channel(name)
    except SlackError as error:
        if str(error) == "channel_not_found":
            found.faults.append(f"{about} does not exist, or is private and the app has not been invited")
        elif str(error) == "missing_scope":
            found.warnings.append(f"{about} was not checked, for lack of a scope")
        else:
            found.faults.append(f"{about}: {_in_words(error)}")
        return
    if channel.is_archived:
        found.faults.append(f"{about} is archived")
    elif not channel.is_member:
        found.faults.append(f"{about} does not have the app; invite it there")
    if channel.is_ext_shared:
        found.warnings.append(f"{about} is shared with another company, which would see calls' arguments")


def _lacking(scopes: Iterable[str], granted: frozenset[str]) -> str:
    missing = ", ".join(scope for scope in scopes if scope not in granted)
    return missing and f"slack.bot_token: it lacks these scopes: {missing}"


def _in_words(error: SlackError) -> str:
    return f"Slack says {error}" if error.is_refusal else f"Slack cannot be asked: {error}"
