"""What `mcp-gateway check` does: start the gateway's parts on a scratch store, and report on each."""

import asyncio
import os
import re
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import replace
from structlog.typing import EventDict

from gateway.app import assemble
from gateway.base.clock import Clock
from gateway.base.escaping import visible
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.catalog.routes import survey
from gateway.cli.actions.policy import example_results
from gateway.cli.failures import one_line_errors
from gateway.cli.output import counting, print_json, print_rows
from gateway.features.gateway import Gateway
from gateway.outbound.addresses import check_url, resolve_name
from gateway.outbound.oauth import ProviderError
from gateway.protocol.call import GATEWAY
from gateway.server.serving import tls_context
from gateway.settings.loader import load_settings
from gateway.settings.model import Settings
from gateway.store.contract import StoreError
from gateway.store.engines import open_store, sqlite_path
from gateway.store.secret import earlier_secret, stored_secret
from gateway.upstream.lists.listing import TOOLS
from gateway.upstream.server import Upstream

POLL_SECONDS = 0.1
_ERROR = re.compile(r"(?i)^(?!\s).*(error|exception)\b.*:")
_OPERATOR = Principal("check", roles=("admin",))


class Check:
    def __init__(self, settings: Settings, patience: float) -> None:
        self.faults: list[str] = []
        self.warnings: list[str] = []
        self.upstreams: list[dict[str, Any]] = []
        self._settings = settings
        self._patience = patience
        self._redactor = Redactor(settings.secrets())
        self._last_words: dict[str, str] = {}

    def hear(self, _logger: Any, _method: str, line: EventDict) -> EventDict:
        """Takes the log's place, for what it alone knows about an upstream's failure."""
        if line["event"] in ("upstream stderr", "cannot list"):
            said, earlier = line.get("text") or line["reason"], self._last_words.get(line["upstream"], "")
            if _ERROR.search(said) or not _ERROR.search(earlier):  # a stack or a version may follow it
                self._last_words[line["upstream"]] = said
        raise structlog.DropEvent

    async def run(self, scratch: Path) -> None:
        # The real store is only read: a gateway on it would deliver its webhooks and join its replicas.
        clock, settings = Clock(), replace(self._settings, store=f"sqlite:///{scratch}/gateway.db")
        secret = await self._try_store(clock)
        self.warnings += [f"auth.jwt: {warning}" for warning in settings.auth.warnings()]
        await self._try_handlers()
        store = await open_store(settings.store, clock)
        await stored_secret(store, secret)  # which `forward_identity` signs with
        await store.close()
        async with assemble(settings, clock) as gateway:
            with counting("upstreams checked") as progress:
                tries = [
                    asyncio.create_task(self._try(gateway, up))
                    for up in gateway.catalog.upstreams.by_name.values()
                ]
                for each in tries:
                    each.add_done_callback(lambda _: progress())
                self.upstreams = await asyncio.gather(*tries)
            self.warnings += [f"policy: in {rule}, {why}" for rule, why in gateway.policy.rulebook.warnings()]
            for rule, glob in await gateway.catalog.idle_globs(gateway.policy.rulebook):
                self.warnings.append(f"policy: in {rule}, '{glob}' matches no tool")
            for provider in (
                gateway.auth.authenticator.issuers.providers if gateway.auth.authenticator.issuers else ()
            ):
                try:
                    await provider.check()
                except ProviderError as error:
                    self.faults.append(f"auth.jwt: the issuer '{provider.settings.name}' {error}")

    async def _try_handlers(self) -> None:
        webhooks = self._settings.webhooks
        for number, handler in enumerate(webhooks.handlers):
            try:
                await check_url(handler.url, webhooks.networks(), resolve_name)
            except ValueError as error:
                self.faults.append(f"webhooks.handlers[{number}]: the url {error}")

    async def _try_store(self, clock: Clock) -> bytes | None:
        if (path := sqlite_path(self._settings.store)) and not path.exists():
            if not os.access(next(folder for folder in path.parents if folder.exists()), os.W_OK):
                self.faults.append(f"store: {path} cannot be created")
            return None
        try:
            store = await open_store(self._settings.store, clock)
            try:
                self.warnings += [f"store: {risk}" for risk in await store.risks()]
                await store.ping()
                stop = await store.subscribe("check", lambda _: None)
                stop()
                return await earlier_secret(store)
            finally:
                await store.close()
        except StoreError as error:
            self.faults.append(f"store: {error}")
            return None

    async def _try(self, gateway: Gateway, upstream: Upstream) -> dict[str, Any]:
        name, listed = upstream.name, False
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while not listed and upstream.health.state != "down":
                    await asyncio.sleep(POLL_SECONDS)
                    cached = await upstream.listing(TOOLS, GATEWAY, "known")
                    listed = cached.listing is not None
                    if upstream.health.state == "healthy" and cached.fetch is None:
                        break
        status, _ = await survey(
            gateway.catalog.upstreams, gateway.policy, self._redactor, _OPERATOR, upstream
        )
        if not listed:
            healthy = status.health == "healthy"
            cause = "The server does not list its tools" if healthy else status.last_error
            said = f". It last said: {self._last_words[name]}" if name in self._last_words else ""
            self.faults.append(self._redactor.text(f"{name}: {cause or 'The server has not answered'}{said}"))
        self.warnings += [f"{name}: {tool.name} is withheld: {tool.reason}" for tool in status.withheld]
        shown = {"name": name, "health": status.health, "era": status.era, "transport": status.transport}
        return shown | {"tools": len(status.tools)}


def run_check(config: Path, patience: float, as_json: bool) -> None:
    with one_line_errors(), tempfile.TemporaryDirectory() as scratch:
        settings = load_settings(config, os.environ)
        tls_context(settings.server)
        examples = example_results(settings.policy.files, settings.policy.default)
        check = Check(settings, patience)
        check.faults += [
            "{file}: {test}: expected {expected}, got {got}".format(**result)
            for result in examples
            if not result["passed"]
        ]
        # An interrupt ends the children too.
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        structlog.configure(processors=[check.hear])
        asyncio.run(check.run(Path(scratch)))
    if as_json:
        found = {"upstreams": check.upstreams, "faults": check.faults, "warnings": check.warnings}
        print_json({"ok": not check.faults, **found})
    else:
        print_rows(check.upstreams, ("name", "health", "era", "transport", "tools"), False, "No upstreams.")
        print()
        for kind, lines in (("warning", check.warnings), ("fault", check.faults)):
            for line in lines:
                print(f"{kind}: {visible(line)}")
        count = len(check.faults)
        print(f"{config} has {count} fault{'s' * (count > 1)}." if count else f"{config} is in order.")
    sys.exit(1 if check.faults else 0)
