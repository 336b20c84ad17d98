"""Slack's Web API, with all of its failures as one error."""

import logging
from collections.abc import Awaitable
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from slack_sdk.errors import SlackApiError
from slack_sdk.web.async_client import AsyncWebClient
from slack_sdk.web.async_slack_response import AsyncSlackResponse
from yarl import URL

from gateway.base.clock import Clock
from gateway.base.mrkdwn import escaped
from gateway.outbound.faults import connection_fault
from gateway.outbound.proxies import Proxies
from gateway.outbound.retry_after import retry_after
from gateway.settings.slack import Slack
from gateway.slack.blocks import Block
from gateway.slack.messages import MessageBody

WAIT_SECONDS = 10.0
UNSTATED_PAUSE_SECONDS = 30.0
MAX_HISTORY = 999
# Slack says of these that a part of the request may have succeeded.
_UNCERTAIN = ("internal_error", "fatal_error", "request_timeout", "service_unavailable")
_LITERAL: dict[str, Any] = {"parse": "none", "link_names": False}

# The SDK's own lines quote whole responses, a socket's ticket and a proxy's password.
SILENT = logging.Logger("slack_sdk", logging.CRITICAL + 1)
T = TypeVar("T")


class SlackError(Exception):
    """Its text is Slack's code for it, or why there was no answer."""

    def __init__(
        self, cause: str, *, is_refusal: bool = False, had_no_effect: bool = False, pause: float | None = None
    ) -> None:
        super().__init__(cause)
        self.is_refusal = is_refusal
        self.had_no_effect = had_no_effect or is_refusal  # for certain
        self.pause = pause  # the seconds that Slack wants before the next


class Posted(Struct, frozen=True):
    channel: str
    ts: str


class Bot(Struct):
    bot_id: str | None = None  # a user's token has none
    scopes: frozenset[str] | None = None


class SlackChannel(Struct, frozen=True):
    id: str
    is_member: bool = True
    is_archived: bool = False
    is_ext_shared: bool = False


class _AboutChannel(Struct):
    channel: SlackChannel


class _Message(Struct):
    ts: str
    bot_id: str | None = None
    blocks: list[Block] = []


class _History(Struct):
    messages: list[_Message]


class _Socket(Struct):
    url: str


class SlackApi:
    def __init__(self, settings: Slack, proxies: Proxies, clock: Clock) -> None:
        self._settings = settings
        self._proxies = proxies
        self._clock = clock
        self._session = aiohttp.ClientSession(
            cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout(2 * WAIT_SECONDS)
        )
        # A retry of its own could post a message twice.
        self.client = AsyncWebClient(
            settings.bot_token, settings.api_url, session=self._session, logger=SILENT, retry_handlers=[]
        )
        self.client.proxy = self.proxy_for(settings.api_url)  # it has taken the environment's

    async def close(self) -> None:
        await self._session.close()

    def proxy_for(self, address: str) -> str | None:
        url = URL(address)
        proxy = self._proxies.for_url(
            url.with_scheme({"wss": "https", "ws": "http"}.get(url.scheme, url.scheme))
        )
        return None if proxy is None else str(proxy)

    async def bot(self) -> Bot:
        answer = await self._answer(self.client.auth_test())
        granted = answer.headers.get("X-OAuth-Scopes")
        scopes = None if granted is None else frozenset(granted.replace(",", " ").split())
        return Bot(_read(answer, Bot).bot_id, scopes)

    async def channel(self, channel: str) -> SlackChannel:
        return _read(
            await self._answer(self.client.conversations_info(channel=channel)), _AboutChannel
        ).channel

    async def socket_url(self) -> str:
        opening = self.client.apps_connections_open(app_token=self._settings.app_token or "")
        return _read(await self._answer(opening), _Socket).url

    async def post(self, to: str, content: MessageBody) -> Posted:
        """To a channel, or to a user directly."""
        posting = self.client.chat_postMessage(
            channel=to,
            text=content.text,
            blocks=content.blocks,
            mrkdwn=False,
            unfurl_links=False,
            unfurl_media=False,
            **_LITERAL,
        )
        return _read(await self._answer(posting), Posted)

    async def update(self, posted: Posted, content: MessageBody) -> None:
        await self._answer(
            self.client.chat_update(
                channel=posted.channel, ts=posted.ts, text=content.text, blocks=content.blocks, **_LITERAL
            )
        )

    async def find(self, to: str, block_id: str, since: float) -> Posted | None:
        """The app's own message with that block."""
        if not to.startswith(("C", "G")):
            to = _read(await self._answer(self.client.conversations_open(users=to)), _AboutChannel).channel.id
        reading = self.client.conversations_history(channel=to, oldest=f"{since:.6f}", limit=MAX_HISTORY)
        for message in _read(await self._answer(reading), _History).messages:
            has_block = any(block.get("block_id") == block_id for block in message.blocks)
            if has_block and message.bot_id == (await self.bot()).bot_id:
                return Posted(to, message.ts)
        return None

    async def tell_privately(self, channel: str, user: str, text: str) -> None:
        await self._answer(self.client.chat_postEphemeral(channel=channel, user=user, text=escaped(text)))

    async def open_form(self, trigger_id: str, view: Block) -> None:
        await self._answer(self.client.views_open(trigger_id=trigger_id, view=view))

    async def _answer(self, request: Awaitable[AsyncSlackResponse]) -> AsyncSlackResponse:
        try:
            async with self._clock.timeout(WAIT_SECONDS):
                return await request
        except SlackApiError as error:
            raise self._failure(error.response) from None
        except TimeoutError:
            raise SlackError(f"no answer within {WAIT_SECONDS:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError, AttributeError) as error:  # the last: text for JSON
            is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ClientHttpProxyError)
            raise SlackError(connection_fault(error), had_no_effect=is_unsent) from None

    def _failure(self, answer: AsyncSlackResponse | aiohttp.ClientResponse) -> SlackError:
        if isinstance(answer, AsyncSlackResponse):
            status, said = (
                answer.status_code,
                answer.data.get("error") if isinstance(answer.data, dict) else None,
            )
        else:
            status, said = answer.status, None
        if status == 429 or said in ("ratelimited", "rate_limited"):
            pause = retry_after(answer.headers, self._clock.now()) or UNSTATED_PAUSE_SECONDS
            return SlackError("ratelimited", is_refusal=True, pause=pause)
        if isinstance(said, str) and status < 500:
            return SlackError(said[:100], is_refusal=said not in _UNCERTAIN)
        return SlackError(f"HTTP {status}, and no answer of Slack's", is_refusal=400 <= status < 500)


def _read(answer: AsyncSlackResponse, kind: type[T]) -> T:
    try:
        return msgspec.convert(answer.data, kind)
    except msgspec.ValidationError as error:
        raise SlackError(f"its answer cannot be read: {error}") from None
