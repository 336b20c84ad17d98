"""Reads the configuration again when asked to, and when it or a file that it names changes."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import structlog
from msgspec import Struct
from msgspec.structs import fields, replace

from gateway.auth.identities import IdentityConflict
from gateway.base.clock import Clock
from gateway.base.redaction import Redactor
from gateway.features.gateway import Gateway
from gateway.settings.document import ConfigError, Invalid
from gateway.settings.loader import load_settings
from gateway.settings.model import Settings
from gateway.store.contract import StoreError

log = structlog.get_logger()

POLL_SECONDS = 0.5
RELOADED = ("upstreams", "toolsets", "policy", "auth", "instructions")
Stamps = dict[Path, tuple[int, ...] | None]


def merged(running: Settings, read: Settings, file: Path) -> Settings:
    """`running`, with those parts of `read` that need no restart."""
    try:
        webhooks = replace(running.webhooks, handlers=read.webhooks.handlers)
        return replace(running, webhooks=webhooks, **{name: getattr(read, name) for name in RELOADED})
    except Invalid as error:
        key = ".".join(map(str, error.path))
        raise ConfigError(f"{file}: until a restart, {key}: {error}") from None


def _differences(old: Struct, new: Struct) -> list[str]:
    """The keys that differ, such as `server.debug`."""
    found = []
    for field in fields(new):
        before, after = getattr(old, field.name), getattr(new, field.name)
        if isinstance(after, Struct) and type(before) is type(after):
            found += [f"{field.encode_name}.{key}" for key in _differences(before, after)]
        elif before != after:
            found.append(field.encode_name)
    return found


class Reloader:
    def __init__(self, file: Path, started: Settings, gateway: Gateway, logs: Redactor, clock: Clock) -> None:
        self.asked = asyncio.Event()
        self._file = file
        self._started = self._read = started
        self._named: set[Path] = set()  # by ${file:PATH}
        self._gateway = gateway
        self._logs = logs
        self._clock = clock

    async def run(self) -> None:
        """Polling sees every way of saving a file, also a swapped link, as Kubernetes does it."""
        if not await asyncio.to_thread(self._file.is_file):  # a pipe can be read only once
            return
        seen: Stamps | None = None
        tried = None  # so the first look also catches a change during start-up
        while True:
            earlier, seen = seen, await asyncio.to_thread(self._stamps)
            # A file must stay the same for a moment, or it may be half written.
            if (asked := self.asked.is_set()) or (seen == earlier and seen != tried):
                self.asked.clear()
                tried = seen if await self._reload(asked) else None
            await self._clock.wait(self.asked, POLL_SECONDS)

    async def _reload(self, asked: bool) -> bool:
        """False if trying the same files again might succeed."""
        named, earlier = set[Path](), self._read
        try:
            self._read = await asyncio.to_thread(load_settings, self._file, os.environ, named)
            self._logs.learn(self._read.secrets())
            changed = await self._gateway.reload(
                merged(self._gateway.settings, self._read, self._file), named
            )
        except (ConfigError, IdentityConflict, StoreError) as error:
            log.error("reload failed; the earlier configuration stays in force", reason=str(error))
            if isinstance(error, StoreError):
                return False
            self._gateway.reload_ended.send(False)
            return True
        except Exception:  # or no later change would be read, such as one that removes a token
            log.exception("reload failed; the earlier configuration stays in force")
            self._gateway.reload_ended.send(False)
            return True
        finally:
            self._named = named  # up to the one that failed, if one did
        self._gateway.reload_ended.send(True)
        if changed or asked:
            log.info("configuration reloaded", changed=changed)
        waiting = _differences(merged(self._started, self._read, self._file), self._read)
        if waiting and (asked or earlier != self._read):
            log.warning("these settings take effect only after a restart", settings=waiting)
        return True

    def _stamps(self) -> Stamps:
        stamps: Stamps = dict.fromkeys((self._file, *self._read.policy.files, *self._named))
        for path in stamps:
            with suppress(OSError, ValueError):
                status = path.stat()
                stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return stamps
