"""The features as one running gateway: started, reloaded and wound down."""

import asyncio
from pathlib import Path

import structlog
from aiohttp import web

from gateway.audit.configuration import ConfigurationAudit
from gateway.features.auth import AuthFeature
from gateway.features.connections import ConnectionsFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.policy import PolicyFeature
from gateway.features.router import RouterFeature
from gateway.http.bodies import ArrivingBodies
from gateway.http.site import build_site
from gateway.policy.files import load_rulebook
from gateway.policy.mistakes import likely_mistakes
from gateway.policy.rulebook import Rulebook
from gateway.settings.model import Settings
from gateway.store.contract import StoreError
from gateway.upstream.registry import UpstreamRegistry

log = structlog.get_logger()


def read_files(settings: Settings, named: set[Path] | None = None) -> Rulebook:
    """The policy, and a check of the upstreams' certificates. Raises ConfigError."""
    rulebook = load_rulebook(settings.policy.files, settings.policy.default, named)
    UpstreamRegistry.check(settings.upstreams)
    return rulebook


class Gateway:
    def __init__(
        self,
        core: Core,
        auth: AuthFeature,
        policy: PolicyFeature,
        mcp: RouterFeature,
        connections: ConnectionsFeature,
        features: Feature,
    ) -> None:
        self.settings = core.settings
        self.routes = features.routes
        self.auth = auth
        self.connections = connections
        self.policy = policy.current
        self.inspector = policy.inspector
        self.catalog = mcp.catalog
        self.toolsets = mcp.toolsets
        self.resources = mcp.resources
        self.reload_ended = core.reload_ended
        self.arriving = ArrivingBodies()
        self.site = build_site(
            core.settings,
            features.routes,
            features.http_routes,
            auth.authentication,
            auth.throttle,
            self.arriving,
            core.check_ready,
            core.clock,
        )
        self.site.on_shutdown.append(self._drain)
        self._core = core
        self._audit = ConfigurationAudit(core.audit, core.fingerprints, core.store)
        self._features = features
        self._upstreams = mcp.catalog.upstreams

    async def start(self) -> None:
        core = self._core
        core.stack.push_async_callback(core.background.close)
        core.stack.push_async_callback(core.calls.close)
        await core.relay.join()
        await core.store.format()  # fails if a later release began to migrate before it could see us
        await self._audit.note("config.loaded", self.settings, self.policy.rulebook.source)
        for start in self._features.on_start:
            start()
        for job in self._features.jobs:
            core.background.spawn(job())
        core.background.spawn(self._warn_of_mistakes(), expected=(StoreError,))

    async def reload(self, settings: Settings, named: set[Path] | None = None) -> list[str]:
        """Put the reloaded sections in force: all of them, or if it raises, none.
        Returns which have changed. `named` gets the files that policy takes values from."""
        self._core.redactor.learn(settings.secrets())
        rulebook = await asyncio.to_thread(read_files, settings, named)
        self._core.redactor.learn(rulebook.secrets())
        old, earlier = self.settings, list(self._upstreams.by_name.values())
        differs = {
            "upstreams": repr(settings.upstreams) != repr(old.upstreams),  # their order counts
            "toolsets": settings.toolsets != old.toolsets,
            "policy": rulebook.source != self.policy.rulebook.source,
            "auth": settings.auth != old.auth,
            "instructions": settings.instructions != old.instructions,
            "webhooks": settings.webhooks != old.webhooks,
        }
        if any(differs.values()):
            await self.auth.authenticator.check(settings.auth)
            await self._audit.note("config.reloaded", settings, rulebook.source)
            # Nothing below waits, so no call sees a part of the change.
            for use in self._features.on_reload:
                use(settings)
            self.policy.use(rulebook, settings.auth.anonymous)
            for upstream in self._upstreams.use(settings.upstreams):
                upstream.start()
        if differs["upstreams"] or differs["toolsets"] or differs["policy"]:
            self._upstreams.announce_change(earlier)
            self._core.background.spawn(self._warn_of_mistakes(), expected=(StoreError,))
        self.settings = settings
        return [name for name, changed in differs.items() if changed]

    async def finish_calls(self) -> None:
        await self._core.calls.finish()
        self._core.relay.leave()  # only now: until here, this process's own calls needed the others' answers
        for upstream in self._upstreams.by_name.values():
            upstream.leave()
        await self._core.relay.finish_serving()

    def cut_off_calls(self) -> None:
        for upstream in self._upstreams.running:
            upstream.cut_off()

    async def _drain(self, _site: web.Application) -> None:
        self.arriving.cut_off()
        for end_streams in self._features.on_drain:
            end_streams()

    async def _warn_of_mistakes(self) -> None:
        rulebook = self.policy.rulebook
        for rule, reason in likely_mistakes(rulebook):
            log.warning("the policy may not mean what it seems to", rule=rule, reason=reason)
        for rule, glob in await self.catalog.idle_globs(rulebook):
            log.warning("a glob matches no tool; rules use <upstream>__<original name>", rule=rule, glob=glob)
        for toolset, warnings in (await self.toolsets.warnings()).items():
            for reason in warnings:
                log.warning("a toolset may not have what was meant", toolset=toolset, reason=reason)
