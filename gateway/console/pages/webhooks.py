"""Handlers, their deliveries, and sending those again."""

from functools import partial
from typing import Any

from gateway.base.errors import InvalidRequest
from gateway.console.pages.page import Action, ConsolePage, FormResult, Values, counted
from gateway.console.visit import Visit
from gateway.webhooks.handlers import MAX_HANDLERS

_CHOSEN = "handler "  # starts the name of a handler's checkbox


async def _handlers(visit: Visit) -> Values:
    """With those among them whose dead letters the page is about."""
    handlers: list[Any] = (await visit.call("GET /v1/handlers", limit=MAX_HANDLERS)).items
    wanted = visit.query.get("handler_id")
    with_dead = [each for each in handlers if each.dead_letters and wanted in (None, each.id)]
    return {
        "handlers": {each.id: each for each in handlers},
        "replayable": [each for each in with_dead if each.replay_objection is None],
        "blocked": [each for each in with_dead if each.replay_objection is not None],
    }


async def _webhooks(visit: Visit) -> Values:
    return await _handlers(visit) | {
        "triggers": await visit.listed("GET /v1/triggers", "status", "handler_id")
    }


async def _trigger(visit: Visit) -> Values:
    return {"trigger": await visit.call("GET /v1/triggers/{id}", visit.id)}


async def _replay(visit: Visit) -> FormResult:
    trigger = await visit.act("POST /v1/triggers/{id}/replay")
    return FormResult(f"{trigger.id} was queued to be sent. Its attempts show how that went.")


async def _replay_all(visit: Visit) -> FormResult:
    chosen = [name.removeprefix(_CHOSEN) for name in visit.form if name.startswith(_CHOSEN)]
    if not chosen:
        raise InvalidRequest("Choose at least one handler")
    body = {"since": "0", "until": visit.form.get("until"), "handler_ids": chosen}
    answer = await visit.call("POST /v1/triggers/replay", body=body)
    sentences = [f"{answer.replayed:,} replayed."]
    if answer.skipped:
        sentences.append(f"{answer.skipped:,} skipped, because their handler is gone or disabled.")
    elif not answer.replayed:
        sentences.append("They were no longer dead letters.")
    if answer.more:
        sentences.append("There are more; replay again.")
    return FormResult(" ".join(sentences), "good" if answer.replayed and len(sentences) == 1 else "warn")


async def _enable(replay: bool, visit: Visit) -> FormResult:
    handler = await visit.act("POST /v1/handlers/{id}/enable", {"replay": replay})
    text, letters = "The handler was enabled.", counted(handler.dead_letters, "dead letter")
    if handler.dead_letters:
        text += f" Queued to be sent: its {letters}." if replay else f" Not sent: its {letters}."
    if handler.dropped:
        return FormResult(
            f"{text} It has lost {counted(handler.dropped, 'event')} to a full backlog.", "warn"
        )
    return FormResult(text)


_ACTIONS: dict[str, Action] = {
    "replay": _replay,
    "replay-all": _replay_all,
    "enable": partial(_enable, False),
    "enable-and-replay": partial(_enable, True),
}
PAGES = (
    ConsolePage("/webhooks", "webhooks", "GET /v1/triggers", _webhooks, _ACTIONS, "Webhooks"),
    ConsolePage("/webhooks/replay", "replay", "GET /v1/triggers", _handlers, section="Webhooks"),
    ConsolePage("/triggers/{id}", "trigger", "GET /v1/triggers", _trigger, _ACTIONS, section="Webhooks"),
)
