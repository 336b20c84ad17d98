"""What Slack sends when someone presses a button, sends a form or types the command."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.slack.links import SlackUser
from gateway.slack.messages import REASON


class Press(Struct, frozen=True):
    user: SlackUser
    channel: str
    decision_id: str
    verdict: Literal["approve", "deny"]
    trigger_id: str


class Denial(Struct, frozen=True):
    user: SlackUser
    channel: str
    decision_id: str
    reason: str | None


class Command(Struct, frozen=True):
    user: SlackUser
    text: str


class _Named(Struct):
    id: str
    team_id: str | None = None


class _Action(Struct):
    action_id: Literal["approve", "deny"]
    value: str


class _Value(Struct):
    value: str | None = None


class _State(Struct):
    values: dict[str, dict[str, _Value]]


class _View(Struct):
    callback_id: Literal["deny"]
    private_metadata: str
    state: _State


class _Interaction(Struct, kw_only=True):
    user: _Named
    team: _Named | None = None
    enterprise: _Named | None = None

    def sender(self) -> SlackUser:
        """A guest from another company has that company's team."""
        own = self.enterprise.id if self.enterprise else self.user.team_id
        return SlackUser(self.user.id, own or (self.team.id if self.team else ""))


class _BlockActions(_Interaction, tag="block_actions", kw_only=True):
    channel: _Named
    trigger_id: str
    actions: tuple[_Action]


class _ViewSubmission(_Interaction, tag="view_submission", kw_only=True):
    view: _View


class _SlashCommand(Struct):
    user_id: str
    team_id: str
    enterprise_id: str | None = None
    user_name: str = ""
    text: str = ""


def read_payload(payload: Any) -> Press | Denial | Command | None:
    """None for anything else."""
    try:
        if "command" in payload:
            typed = msgspec.convert(payload, _SlashCommand)
            user = SlackUser(typed.user_id, typed.enterprise_id or typed.team_id, typed.user_name[:100])
            return Command(user, typed.text)
        sent: _BlockActions | _ViewSubmission = msgspec.convert(payload, _BlockActions | _ViewSubmission)
        if isinstance(sent, _BlockActions):
            (action,) = sent.actions
            return Press(sent.sender(), sent.channel.id, action.value, action.action_id, sent.trigger_id)
        decision_id, channel = sent.view.private_metadata.split()
        return Denial(sent.sender(), channel, decision_id, sent.view.state.values[REASON][REASON].value)
    except (ValueError, KeyError, TypeError):
        return None
