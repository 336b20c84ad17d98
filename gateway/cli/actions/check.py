"""What `mcp-gateway check` does: start the gateway's parts on a scratch store, and report on each."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Raw
from yarl import URL

from gateway.base.clock import Clock
from gateway.base.escaping import visible
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.catalog.pins.changes import ToolChanges
from gateway.catalog.routes import survey
from gateway.cli.actions.policy import example_results
from gateway.cli.actions.sign_in_probe import sign_in_needs
from gateway.cli.actions.trial import held_tools, trial_gateway, until_known
from gateway.cli.failures import one_line_errors
from gateway.cli.output import counting, print_json, print_rows
from gateway.connections.discovery import SetupFault
from gateway.features.gateway import Gateway
from gateway.features.slack import require_slack_sdk
from gateway.outbound.addresses import check_url, resolve_name
from gateway.outbound.oauth import ProviderError
from gateway.outbound.proxies import Proxies, ignored_variables
from gateway.policy.mistakes import likely_mistakes
from gateway.policy.rulebook import Rulebook
from gateway.protocol.call import GATEWAY
from gateway.protocol.errors import RpcError
from gateway.protocol.fields import read
from gateway.server.serving import tls_context
from gateway.settings.loader import load_settings
from gateway.settings.model import SHORTEST_TIMEOUT, Settings
from gateway.settings.section import is_loopback
from gateway.store.contract import StoreError
from gateway.store.engines import open_store, sqlite_path
from gateway.store.secret import earlier_secret
from gateway.upstream.connectable import ConnectableUpstream
from gateway.upstream.errors import UpstreamError
from gateway.upstream.lists.listing import KINDS, PROMPTS, RESOURCES, TOOLS, ListKind
from gateway.upstream.server import Upstream
from gateway.upstream.transports.stdio import withheld_network_variables

UNDECLARED_SECONDS = 2.0
_OPERATOR = Principal("check", roles=("admin",))


class ConfigCheck:
    def __init__(self, settings: Settings, patience: float) -> None:
        self.faults: list[str] = []
        self.warnings: list[str] = []
        self.upstreams: list[dict[str, Any]] = []
        self.additions: dict[str, dict[str, Any]] = {}  # to upstreams that want a sign-in
        self._settings = settings
        self._patience = patience
        self._redactor = Redactor(settings.secrets())

    async def run(self) -> None:
        settings, secret = self._settings, await self._try_store(Clock())
        self.warnings += [f"auth.jwt: {warning}" for warning in settings.auth.warnings()]
        if warning := ignored_variables(settings.proxy, os.environ):
            self.warnings.append(f"proxy: {warning}")
        if settings.server.base_url.endswith(settings.server.path):
            url = settings.server.base_url + settings.server.path
            self.warnings.append(f"server.public_url: the endpoint's path is added to it, which makes {url}")
        if settings.secret is None and any(upstream.connect for upstream in settings.upstreams.values()):
            self.warnings.append(
                "secret: it is unset, so the key to people's tokens is in the store beside them; "
                "write `secret: ${GATEWAY_SECRET}` before anyone connects"
            )
        await self._try_handlers()
        async with trial_gateway(settings, secret) as gateway:
            with counting("upstreams checked") as progress:
                tries = [
                    asyncio.create_task(self._try(up)) for up in gateway.catalog.upstreams.by_name.values()
                ]
                for each in tries:
                    each.add_done_callback(lambda _: progress())
                await asyncio.gather(*tries)
            self.upstreams = [
                await self._report(gateway, up) for up in gateway.catalog.upstreams.by_name.values()
            ]
            self.warnings += [
                f"policy: in {rule}, {why}" for rule, why in likely_mistakes(gateway.policy.rulebook)
            ]
            if (hold := settings.approvals.hold) >= SHORTEST_TIMEOUT and gateway.policy.rulebook.holds_any:
                self.warnings.append(
                    f"approvals.hold: it is {hold:g} s, and some clients give up after {SHORTEST_TIMEOUT}, "
                    "so their model never gets its receipt; write `approvals: {hold: 3s, wait: 20s}`"
                )
            for rule, glob in await gateway.catalog.idle_globs(gateway.policy.rulebook):
                self.warnings.append(
                    f"policy: in {rule}, '{glob}' matches no tool; rules use <upstream>__<original name>"
                )
            for guard in gateway.policy.rulebook.guards:
                if fault := await gateway.inspector.fault_of(guard):
                    is_fatal = guard.on_error == "block" and guard.action != "flag"
                    (self.faults if is_fatal else self.warnings).append(f"policy: in {guard.name}, {fault}")
            await self._try_slack(gateway.policy.rulebook)
            for name, warnings in (await gateway.toolsets.warnings()).items():
                self.warnings += [f"toolsets.{name}: {warning}" for warning in warnings]
            for provider in (
                gateway.auth.authenticator.issuers.providers if gateway.auth.authenticator.issuers else ()
            ):
                try:
                    await provider.check()
                except ProviderError as error:
                    self.faults.append(f"auth.jwt: the issuer '{provider.settings.name}' {error}")
            refusing = [
                name
                for name, upstream in gateway.catalog.upstreams.by_name.items()
                if (failure := upstream.health.last_failure) and failure[0].status == 401
            ]
        for name, need in (await sign_in_needs(settings, refusing)).items():
            self.additions[name] = {"connect": need.connect}
            self.warnings += [f"{name}: {need.remaining}"] * bool(need.remaining)

    async def _try_handlers(self) -> None:
        webhooks, proxies = self._settings.webhooks, Proxies.of(self._settings.proxy, os.environ)
        for number, handler in enumerate(webhooks.handlers):
            try:
                proxied = proxies.for_url(URL(handler.url)) is not None
                await check_url(handler.url, webhooks.networks(), resolve_name, may_be_unknown=proxied)
            except ValueError as error:
                self.faults.append(f"webhooks.handlers[{number}]: the url {error}")

    async def _try_slack(self, rulebook: Rulebook) -> None:
        rules = [*rulebook.rules, *(each.as_rule() for each in rulebook.budgets if each.over == "approve")]
        named = [rule.channel for rule in rules if rule.channel]
        if (slack := self._settings.slack) is None:
            self.warnings += ["policy: it names a Slack channel, but there is no `slack` section"] * bool(
                named
            )
            return
        require_slack_sdk(self._settings)
        if is_loopback(URL(self._settings.server.base_url).host or ""):
            lost = "its links and its requests" if slack.signing_secret else "its links"
            self.warnings.append(
                f"slack: without a server.public_url, {lost} reach the gateway only from here"
            )
        nowhere = [
            rule.name for rule in rules if rule.effect == "approve" and not (rule.channel or slack.channel)
        ]
        self.warnings += [f"slack: there is no channel for {', '.join(nowhere)}"] * bool(nowhere)
        from gateway.slack.api import SlackApi
        from gateway.slack.setup import examine

        api = SlackApi(slack, Proxies.of(self._settings.proxy, os.environ), Clock())
        try:
            found = await examine(slack, api, filter(None, [slack.channel, *named]))
        finally:
            await api.close()
        self.faults += found.faults
        self.warnings += found.warnings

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
                if pending := await ToolChanges(0, store, clock).count_pending():
                    self.warnings.append(
                        f"pins: changes that are not accepted: {pending}; see `tools changes`"
                    )
                stop = await store.subscribe("check", lambda _: None)
                stop()
                return await earlier_secret(store)
            finally:
                await store.close()
        except StoreError as error:
            self.faults.append(f"store: {error}")
            return None

    async def _try(self, upstream: Upstream) -> None:
        await until_known(upstream, self._patience)
        await asyncio.gather(*(self._try_list(upstream, kind) for kind in KINDS))

    async def _report(self, gateway: Gateway, upstream: Upstream) -> dict[str, Any]:
        name = upstream.name
        if (
            isinstance(upstream, ConnectableUpstream)
            and upstream.connect.oauth
            and not upstream.health.unreachable
        ):
            try:
                await gateway.connections.flows.check(upstream)
            except SetupFault as fault:
                self.faults.append(self._redactor.text(f"{name}: nobody can connect. {fault}"))
        status, _ = await survey(gateway.catalog, gateway.policy, self._redactor, _OPERATOR, upstream)
        if status.health == "down":
            self.faults.append(f"{name}: {status.last_error}")
        elif status.health == "connecting":
            self.faults.append(self._redactor.text(f"{name}: {upstream.health.unavailable().explanation}"))
        if status.health != "healthy" and (withheld := withheld_network_variables(upstream.settings)):
            self.warnings.append(
                f"{name}: if its command downloads anything, pass it {', '.join(withheld)} in `env`"
            )
        if not status.connect:  # the scratch store has no connections
            self.warnings += [f"{name}: {warning}" for warning in status.warnings]
        self.warnings += [f"{name}: {tool.name} is withheld: {tool.reason}" for tool in status.withheld]
        shown = {"name": name, "health": status.health, "era": status.era, "transport": status.transport}
        return shown | {
            "tools": len(status.tools) + len(status.hidden),
            "held": held_tools(gateway, upstream),
            "connect": status.connect,
        }

    async def _try_list(self, upstream: Upstream, kind: ListKind) -> None:
        if kind.feature in upstream.offer(GATEWAY).features:
            cached = await upstream.listing(kind, GATEWAY, "known")
            if kind is TOOLS and cached.failure and upstream.health.state == "healthy":  # see Health.listed
                self.faults.append(self._redactor.text(f"{upstream.name}: {cached.failure.explanation}"))
        elif kind in (PROMPTS, RESOURCES) and upstream.health.offers and upstream.health.state == "healthy":
            with suppress(RpcError, UpstreamError, TimeoutError):
                async with asyncio.timeout(UNDECLARED_SECONDS):
                    page = await upstream.ask_itself(kind.method)
                if read(page.get(kind.field), list[Raw]):
                    self.warnings.append(
                        f"{upstream.name}: its {kind.field} are not served, since it does not declare them"
                    )


def run_check(config: Path, patience: float, as_json: bool) -> None:
    with one_line_errors():
        settings = load_settings(config, os.environ)
        tls_context(settings.server)
        examples = example_results(settings.policy.files, settings.policy.default)
        check = ConfigCheck(settings, patience)
        check.faults += [
            "{file}: {test}: expected {expected}, got {got}".format(**result)
            for result in examples
            if not result["passed"]
        ]
        # An interrupt ends the children too.
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        asyncio.run(check.run())
    if as_json:
        found = {"upstreams": check.upstreams, "faults": check.faults, "warnings": check.warnings}
        print_json({"ok": not check.faults, **found, "add": check.additions})
    else:
        rows = [
            upstream
            | (
                {"tools": "by connection", "held": None}
                if upstream["connect"]
                else {"held": len(upstream["held"])}
            )
            for upstream in check.upstreams
        ]
        print_rows(rows, ("name", "health", "era", "transport", "tools", "held"), False, "No upstreams.")
        print()
        for kind, lines in (("warning", check.warnings), ("fault", check.faults)):
            for line in lines:
                print(f"{kind}: {visible(line)}")
        for name, addition in check.additions.items():
            print(f"\n{name} wants a sign-in. For each person to connect their own account, add `connect`:\n")
            (method,) = addition["connect"]
            print(f"  upstreams:\n    {name}:\n      connect:\n        {method}: {{}}\n")
        count = len(check.faults)
        print(f"{config} has {count} fault{'s' * (count > 1)}." if count else f"{config} is in order.")
    sys.exit(1 if check.faults else 0)
