"""Makes each message show its decision as that is now: posts it once, and then updates it."""

import hashlib
import random
from contextlib import suppress

import structlog
from msgspec import Struct
from msgspec.structs import replace

from gateway.approvals.decision import Decision
from gateway.approvals.store import DecisionStore
from gateway.auth.identities import Identities
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.protocol.fields import encode
from gateway.settings.slack import Slack
from gateway.slack.api import WAIT_SECONDS, Posted, SlackApi, SlackError
from gateway.slack.links import Links
from gateway.slack.messages import MessageBody, Redact, message_for, people_in, shown_arguments
from gateway.slack.queue import DEFAULT_CHANNEL, KEPT_SECONDS, OUTDATED, PERSON, QUEUE
from gateway.store.contract import ABSENT, Conflict, Delete, Put, Schedule, Store, Unschedule, Write
from gateway.store.table import Table

log = structlog.get_logger()

LEASE_SECONDS = 4 * WAIT_SECONDS  # for the three requests that an attempt can take, and to store its outcome
MAX_REFUSED_LOOKS = 3
MAX_WAIT_SECONDS, MAX_FAILURES = 60.0, 1440  # so about a day
SKEW_SECONDS = 300.0  # between Slack's clock and ours
_PAUSES = "slack-pauses"  # each expires when Slack takes that kind of request again
_GONE = ("message_not_found", "cant_update_message", "edit_window_closed", "is_archived", "is_inactive")


class MessageRecord(Struct, frozen=True):
    to: str  # a channel or a user
    posted: Posted | None = None
    tried_at: float | None = None  # of an attempt to post it, which may have succeeded
    shows: str = ""  # a digest of its content, if that is known
    failures: int = 0
    refusals: int = 0  # of those, the latest ones in which Slack said no
    busy_until: float = 0  # a change makes its job due again, perhaps while another process is sending it

    @property
    def next_request(self) -> str:
        """As Slack limits them: posts for each channel, and the others for the workspace."""
        return "update" if self.posted else "find" if self.tried_at else f"post {self.to}"


class Outbox:
    def __init__(
        self,
        settings: Slack,
        api: SlackApi,
        decisions: DecisionStore,
        links: Links,
        identities: Identities,
        redact: Redact,
        redactor: Redactor,
        store: Store,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._api = api
        self._decisions = decisions
        self._links = links
        self._identities = identities
        self._redact = redact
        self._redactor = redactor
        self._store = store
        self._messages = Table(store, "slack-messages", MessageRecord)
        self._clock = clock

    async def serve(self, key: str) -> None:
        """After a Conflict, another process has the message, and sees to its job."""
        with suppress(Conflict):
            await self._serve(key, *key.split())

    async def _serve(self, key: str, decision_id: str, place: str) -> None:
        outdated = await self._store.get(OUTDATED, key)  # first, so that no later change is taken for done
        change = outdated.version if outdated else ABSENT
        message, version = await self._messages.get(key)
        if message is not None and self._clock.now() < message.busy_until:
            await self._store.commit([_again(key, self._clock.now() + 1)], durable=False)
            return
        record = await self._decisions.get(decision_id)
        if record is None or (message := await self._if_wanted(message, record.decision, place)) is None:
            await self._finish(key, change)
            return
        held = record.decision
        people = await self._identities.among(people_in(held))
        content = message_for(held, shown_arguments(held, self._redact), people, self._redactor.text)
        if message.shows == _digest(content):
            await self._finish(key, change)
        elif (pause := await self._store.get(_PAUSES, message.next_request)) is not None and pause.expires:
            await self._store.commit([_again(key, pause.expires)], durable=False)
        else:
            version = await self._claim(key, held, message, version)
            message, error = await self._attempt(replace(message, shows="", busy_until=0), held, content)
            put = self._put(key, held, message, version)
            if error is None and not message.shows:
                await self._store.commit([put, Schedule(QUEUE, key, self._clock.now())])
            elif error is None or self._gives_up(message, held, error):
                await self._finish(key, change, put)
            else:
                await self._store.commit([put, *self._retry(key, message, error)])

    async def _claim(self, key: str, held: Decision, message: MessageRecord, version: str) -> str:
        """Stores it as it must be found if this process dies. Returns its new version."""
        now = self._clock.now()
        claimed = replace(message, tried_at=message.tried_at or now, shows="", busy_until=now + LEASE_SECONDS)
        await self._store.commit([put := self._put(key, held, claimed, version)])
        return put.version

    async def _if_wanted(
        self, message: MessageRecord | None, held: Decision, place: str
    ) -> MessageRecord | None:
        """Nobody needs a new message about a decision that is settled."""
        if message is not None and (message.posted or message.tried_at):
            return message
        if held.status != "pending_approval":
            return None
        if place == PERSON:
            to = await self._links.user_of(held.owner or "")
        else:
            to = self._settings.channel if place == DEFAULT_CHANNEL else place
        return None if to is None else MessageRecord(to, failures=message.failures if message else 0)

    async def _attempt(
        self, message: MessageRecord, held: Decision, content: MessageBody
    ) -> tuple[MessageRecord, SlackError | None]:
        """Makes its next request. After a search it shows nothing yet, and starts over."""
        now = self._clock.now()
        try:
            if message.posted is not None:
                await self._api.update(message.posted, content)
            elif message.tried_at is not None:
                return MessageRecord(
                    message.to, await self._find(message, held), failures=message.failures
                ), None
            else:
                message = replace(message, posted=await self._api.post(message.to, content))
        except SlackError as error:
            tried_at = message.tried_at or (None if error.had_no_effect else now)
            if error.pause is None:
                refusals = message.refusals + 1 if error.is_refusal else 0
                message = replace(message, failures=message.failures + 1, refusals=refusals)
            return replace(message, tried_at=tried_at), error
        return replace(message, shows=_digest(content), failures=0), None

    async def _find(self, message: MessageRecord, held: Decision) -> Posted | None:
        """Slack has no key that makes a post safe to repeat. An app that may not look risks a second one."""
        assert message.tried_at is not None
        try:
            return await self._api.find(message.to, held.id, message.tried_at - SKEW_SECONDS)
        except SlackError as error:
            is_lasting = str(error) == "missing_scope" or message.refusals >= MAX_REFUSED_LOOKS
            if error.is_refusal and error.pause is None and is_lasting:
                return None
            raise

    def _gives_up(self, message: MessageRecord, held: Decision, error: SlackError) -> bool:
        is_over = message.failures >= MAX_FAILURES or (message.posted is not None and str(error) in _GONE)
        if is_over or (error.pause is None and message.failures % 60 == 1):
            about = {"decision_id": held.id, "to": message.to, "reason": str(error), "retrying": not is_over}
            log.warning("cannot send a message to Slack", **about)
        return is_over

    def _retry(self, key: str, message: MessageRecord, error: SlackError) -> list[Write]:
        due = self._clock.now() + (error.pause or min(2 ** min(message.failures - 1, 10), MAX_WAIT_SECONDS))
        return [
            _again(key, due),
            *([Put(_PAUSES, message.next_request, b"", None, due)] if error.pause else []),
        ]

    async def _finish(self, key: str, change: str, *writes: Write) -> None:
        try:
            await self._store.commit([*writes, Delete(OUTDATED, key, change), Unschedule(QUEUE, key)])
        except Conflict:
            await self._store.commit([*writes, Schedule(QUEUE, key, self._clock.now())])

    def _put(self, key: str, held: Decision, message: MessageRecord, version: str) -> Put:
        expires = max(held.expires_at.timestamp(), self._clock.now()) + KEPT_SECONDS
        return Put(self._messages.name, key, encode(message), version, expires)


def _again(key: str, due: float) -> Schedule:
    """A little later at random, so that what failed together returns apart."""
    return Schedule(QUEUE, key, due + random.random())


def _digest(content: MessageBody) -> str:
    return hashlib.sha256(encode(content)).hexdigest()[:32]
