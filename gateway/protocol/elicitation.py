"""The gateway's own requests that a client open a page (client/elicitation, "URL Mode")."""

import secrets

from msgspec.structs import replace

from gateway.protocol.call import Question
from gateway.protocol.fields import Fields, fields_of, read
from gateway.protocol.messages import Notification


def url_question(url: str, message: str) -> Question:
    return Question("elicitation/create", fields_of(mode="url", url=url, message=message))


def for_legacy(question: Question) -> tuple[Question, Notification]:
    """With the id that 2025-11-25 gives it, and what tells the client that it is over."""
    named = fields_of(elicitationId=secrets.token_hex(16))
    completion = Notification("notifications/elicitation/complete", named)
    return replace(question, params=question.params | named), completion


def accepts(answer: Fields) -> bool:
    """It says that the page will be opened, and nothing about what is done there."""
    return read(answer.get("action"), str) == "accept"
