"""Asks a guard's scanning service about some content, once."""

import asyncio
import hashlib
from contextlib import suppress
from functools import cached_property
from ipaddress import ip_network

import aiohttp
import msgspec
from cachetools import TTLCache

from gateway.base.background import Background
from gateway.base.clock import Clock
from gateway.guards.inspection import Answer
from gateway.outbound.addresses import resolve_name
from gateway.outbound.faults import connection_fault
from gateway.outbound.guarded import GuardedClient
from gateway.outbound.proxies import Proxies
from gateway.policy.guard_model import Guard

REMEMBERED_SECONDS, REMEMBERED_BYTES, ENTRY_BYTES = 3600.0, 32 << 20, 512
MAX_AT_ONCE = 64  # for one service
SPARE_ANSWER_BYTES = 1 << 20  # beyond twice the request
_INLINE_BYTES = 1 << 18
_ANYWHERE = (ip_network("0.0.0.0/0"), ip_network("::/0"))  # the operator chose the address


class ServiceFailed(Exception):
    """Completes "since ...", and holds nothing of the URL or the answer."""


class ScanningServices:
    def __init__(self, proxies: Proxies, clock: Clock, background: Background) -> None:
        self._proxies = proxies
        self._clock = clock
        self._background = background
        self._answers: TTLCache[bytes, Answer] = TTLCache(
            REMEMBERED_BYTES, REMEMBERED_SECONDS, clock.now, _size
        )
        self._asking: dict[bytes, asyncio.Task[Answer]] = {}
        self._slots: dict[str, asyncio.Semaphore] = {}

    @cached_property
    def _client(self) -> GuardedClient:
        return GuardedClient(_ANYWHERE, None, self._proxies, resolve_name)

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()

    async def ask(self, guard: Guard, body: bytes) -> Answer:
        """Raises ServiceFailed. Only answers are remembered."""
        key = _key(guard, body) if len(body) < _INLINE_BYTES else await asyncio.to_thread(_key, guard, body)
        if (answer := self._answers.get(key)) is not None:
            return answer
        if key not in self._asking:
            self._asking[key] = self._background.spawn(self._ask(guard, body, key), expected=(ServiceFailed,))
        return await asyncio.shield(self._asking[key])

    async def _ask(self, guard: Guard, body: bytes, key: bytes) -> Answer:
        assert guard.url is not None
        slots = self._slots.setdefault(guard.name, asyncio.Semaphore(MAX_AT_ONCE))
        try:
            async with self._clock.timeout(guard.timeout), slots:
                answer = msgspec.json.decode(await self._post(guard.url, guard.headers, body), type=Answer)
        except TimeoutError:
            raise ServiceFailed(f"its service did not answer within {guard.timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServiceFailed(f"its service is out of reach ({connection_fault(error)})") from None
        except (ValueError, RecursionError):
            raise ServiceFailed(
                "its service did not answer with an action of allow, block or replace"
            ) from None
        finally:
            del self._asking[key]
        # Without the copies, the cache would hold more than it counts.
        answer = Answer(answer.action, answer.reason, answer.arguments.copy(), answer.result.copy())
        with suppress(ValueError):  # it is larger than the cache
            self._answers[key] = answer
        return answer

    async def _post(self, url: str, headers: dict[str, str], body: bytes) -> bytes:
        headers = {"Content-Type": "application/json", **headers}
        async with await self._client.request("POST", url, headers, body, may_be_unknown=True) as response:
            if response.status != 200:
                raise ServiceFailed(f"its service answered with HTTP {response.status}")
            answer = bytearray()
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > 2 * len(body) + SPARE_ANSWER_BYTES:
                    raise ServiceFailed("its service's answer is too large")
            answer.decode()  # a replacement is passed on as it is, so it must be UTF-8
            return bytes(answer)


def _key(guard: Guard, body: bytes) -> bytes:
    digest = hashlib.sha256(msgspec.json.encode((guard.url, guard.headers)))
    digest.update(body)
    return digest.digest()


def _size(answer: Answer) -> int:
    return ENTRY_BYTES + len(answer.reason or "") + len(answer.arguments) + len(answer.result)
