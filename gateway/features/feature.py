"""What a feature hands to app.py."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from aiohttp import web

from gateway.api.routes import Route
from gateway.catalog.builtin import BuiltinTool
from gateway.catalog.instructions import Guidance
from gateway.settings.model import Settings
from gateway.telemetry.metrics import Gauge

Job = Callable[[], Coroutine[Any, Any, None]]
F = TypeVar("F", bound="Feature")


@dataclass(kw_only=True)
class Feature:
    """A subclass adds its steps, which app.py puts in order, and the parts that later features use."""

    routes: list[Route] = field(default_factory=list)  # under /v1
    console_routes: list[Route] = field(default_factory=list)  # that only the console's pages can call
    http_routes: list[web.RouteDef] = field(default_factory=list)  # any others, with their own authentication
    tools: list[BuiltinTool] = field(default_factory=list)
    instructions: list[Guidance] = field(default_factory=list)
    gauges: list[Gauge] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)  # each runs in the background until the gateway stops
    on_start: list[Callable[[], None]] = field(default_factory=list)  # once every feature is there
    on_reload: list[Callable[[Settings], None]] = field(default_factory=list)  # they neither wait nor raise
    on_drain: list[Callable[[], None]] = field(default_factory=list)  # to end streams, as shutdown begins


class Features(Feature):
    """All that the features so far have handed in."""

    _tools_closed = False

    def close_tools(self) -> list[BuiltinTool]:
        """For the features that must know every tool that a rule can hold, or whose arguments are private."""
        self._tools_closed = True
        return list(self.tools)

    async def add(self, opening: Awaitable[F]) -> F:
        feature = await opening
        for tool in feature.tools:
            if self._tools_closed and (tool.governed or tool.recorded is not None):
                raise RuntimeError(f"the feature that has {tool.name} must come before close_tools in app.py")
        for each in fields(Feature):
            getattr(self, each.name).extend(getattr(feature, each.name))
        return feature
