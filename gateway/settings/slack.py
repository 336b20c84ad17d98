"""The `slack` section."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec.structs import force_setattr

from gateway.settings.document import Invalid
from gateway.settings.section import Section, about, protected_url

INTERACTIONS_PATH = "/slack/interactions"


def tidy_channel(entry: Section, channel: str | None) -> None:
    """Checks the `channel` of a section or a rule, and puts it in Slack's own letter case."""
    if channel is not None:
        tidy = channel.strip().upper()
        is_word = tidy.isalpha() and (len(tidy) < 9 or not channel.isupper())  # an id may have no digit
        if is_word or not re.fullmatch(r"[CG][A-Z0-9]{2,30}", tidy):
            raise Invalid("channel", because="expected a channel's id, such as C0123456789, and not its name")
        force_setattr(entry, "channel", tidy)


class Slack(Section, frozen=True, kw_only=True):
    bot_token: Annotated[str, about("The app's bot token, `xoxb-...`. Needs the `slack` extra.")]
    app_token: Annotated[str | None, about("An app-level token, `xapp-...`, for Socket Mode.")] = None
    signing_secret: Annotated[
        str | None, about("Instead of Socket Mode: verifies what Slack sends to `/slack/interactions`.")
    ] = None
    channel: Annotated[str | None, about("The id of the channel for rules that name none.")] = None
    api_url: Annotated[str, about("Slack's Web API.")] = "https://slack.com/api/"

    def __post_init__(self) -> None:
        for key in ("bot_token", "app_token", "signing_secret"):
            if (secret := getattr(self, key)) is not None:
                force_setattr(self, key, secret := secret.strip())
                if not re.fullmatch(r"[!-~]+", secret):
                    raise Invalid(key, because="is empty, or has a space or a line break in it")
        if self.bot_token.startswith("xapp-") or (self.app_token or "").startswith("xoxb-"):
            raise Invalid(because="bot_token is the one that starts with xoxb-, and app_token with xapp-")
        if self.app_token is None and self.signing_secret is None:
            raise Invalid(because="needs app_token for Socket Mode, or signing_secret, to hear of votes")
        tidy_channel(self, self.channel)
        protected_url(self.api_url, "api_url")

    def secrets(self) -> Iterator[str]:
        yield from (self.bot_token, self.app_token or "", self.signing_secret or "")
