"""Acts on what people do in Slack, whichever way it arrives."""

import asyncio
import hashlib
from collections.abc import Coroutine
from typing import Any, TypeVar

import msgspec
import structlog

from gateway.approvals.decision import IllegalTransition
from gateway.approvals.store import DecisionStore
from gateway.approvals.voting import MAX_REASON, Voting
from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.base.errors import Busy, Forbidden, RequestError, not_found
from gateway.base.mrkdwn import escaped
from gateway.slack.api import SlackApi, SlackError
from gateway.slack.links import Links
from gateway.slack.messages import Redact, denial_form, shown_arguments
from gateway.slack.payloads import Command, Denial, Press, read_payload
from gateway.store.contract import ABSENT, Conflict, Put, Store, StoreError

log = structlog.get_logger()

ANSWER_SECONDS = 2.0  # Slack waits for three
MAX_AT_ONCE = 200
MAX_PAUSE_SECONDS = 30.0  # for a private answer, which is of no use much later
SEEN_SECONDS = 900.0  # longer than a signature is good for
_SEEN = "slack-seen"
_NO_STORE = "The gateway's store is unavailable, so that may not have counted. Try again shortly"

T = TypeVar("T")


class Interactions:
    def __init__(
        self,
        api: SlackApi,
        links: Links,
        decisions: DecisionStore,
        voting: Voting,
        redact: Redact,
        store: Store,
        clock: Clock,
        background: Background,
    ) -> None:
        self._api = api
        self._links = links
        self._decisions = decisions
        self._voting = voting
        self._redact = redact
        self._store = store
        self._clock = clock
        self._background = background
        self._running: set[asyncio.Task[Any]] = set()

    async def answer(self, payload: Any) -> dict[str, str] | None:
        """What to acknowledge it with. The work goes on afterwards. Raises Busy."""
        if (sent := read_payload(payload)) is None:
            return None
        if len(self._running) >= MAX_AT_ONCE:
            raise Busy("busy", "Too many of Slack's requests are under way")
        if not isinstance(sent, Command):
            self._start(self._decide(sent, payload))
            return None
        work = self._start(self._link(sent))
        await asyncio.wait([work], timeout=ANSWER_SECONDS)
        text = work.result() if work.done() else f"That is taking long. See {self._links.page_url}"
        return {"response_type": "ephemeral", "text": escaped(text)}

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._running.add(task := self._background.spawn(work))
        task.add_done_callback(self._running.discard)
        return task

    async def _link(self, command: Command) -> str:
        page = self._links.page_url
        match command.text.replace("`", " ").lower().split():
            case ["link", code]:
                try:
                    person = await self._links.bring_code(code, command.user)
                except (RequestError, StoreError) as error:
                    return _in_words(error)
                return f"To link this Slack account to {person}, go back to {page} and press Link."
        return f"To decide held calls here, link your Slack account at {page}"

    async def _decide(self, sent: Press | Denial, payload: Any) -> None:
        try:
            if await self._is_new(payload):
                await self._act(sent)
        except (RequestError, StoreError, SlackError) as error:
            await self._tell(sent, _in_words(error))

    async def _is_new(self, payload: Any) -> bool:
        """Each press and each form has ids of its own."""
        key = hashlib.sha256(msgspec.json.encode(payload, order="sorted")).hexdigest()
        try:
            await self._store.commit(
                [Put(_SEEN, key, b"", ABSENT, self._clock.now() + SEEN_SECONDS)], durable=False
            )
        except Conflict:
            return False
        return True

    async def _act(self, sent: Press | Denial) -> None:
        # Slack lets a form be opened only within three seconds, and the vote comes with the form.
        opens_form = isinstance(sent, Press) and sent.verdict == "deny"
        voter = await self._links.person_of(sent.user, ask_provider=not opens_form)
        if (record := await self._decisions.get(sent.decision_id)) is None:
            raise not_found("decision")
        if objection := (held := record.decision).objection_to(voter):
            raise Forbidden(objection)
        if isinstance(sent, Denial):
            await self._voting.vote(voter, held.id, "deny", (sent.reason or "")[:MAX_REASON], "slack")
        elif held.status != "pending_approval":
            raise Forbidden(str(IllegalTransition(held)))
        elif opens_form:
            await self._api.open_form(sent.trigger_id, denial_form(held, sent.channel))
        elif shown_arguments(held, self._redact) is None:
            raise Forbidden(f"Its arguments cannot be shown here. Decide at {held.review_url}")
        else:
            await self._voting.vote(voter, held.id, "approve", None, "slack")

    async def _tell(self, sent: Press | Denial, text: str) -> None:
        for is_last in (False, True):
            try:
                await self._api.tell_privately(sent.channel, sent.user.id, text)
                return
            except SlackError as error:
                if is_last or error.pause is None or error.pause > MAX_PAUSE_SECONDS:
                    log.warning("cannot answer someone in Slack", user=sent.user.id, reason=str(error))
                    return
                await self._clock.sleep(error.pause)


def _in_words(error: RequestError | StoreError | SlackError) -> str:
    if isinstance(error, SlackError):
        return f"Slack did not open the form ({error}). Press Deny again"
    return _NO_STORE if isinstance(error, StoreError) else str(error)
