"""One stored event for each `tools/call`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.activity.called import called_tools
from gateway.activity.index import ActivityIndex
from gateway.activity.listing import FindEvent, find_event
from gateway.activity.recorder import Consequences, EventObserver, Recorder
from gateway.activity.routes import activity_routes
from gateway.catalog.builtin import BuiltinTool
from gateway.features.core import Core
from gateway.features.feature import Feature


@dataclass(kw_only=True)
class ActivityFeature(Feature):
    recorder: Recorder
    find_event: FindEvent
    called_tools: Callable[[], Awaitable[set[str]]]


async def open_activity(
    core: Core,
    tools: Sequence[BuiltinTool],
    observers: Sequence[EventObserver],
    consequences: Sequence[Consequences],
) -> ActivityFeature:
    settings, store, clock = core.settings.activity, core.store, core.clock
    # An upstream may be named `tools`, and its calls are then recorded like any other's.
    own = [tool for tool in tools if tool.subject.upstream not in core.settings.upstreams]
    kept = {tool.name: tool.recorded for tool in own if tool.recorded is not None}
    index = ActivityIndex(store, clock)
    return ActivityFeature(
        routes=activity_routes(store, index, clock),
        jobs=[index.follow_forever, core.housekeeping(lambda: index.trim(clock.now() - settings.retention))],
        find_event=partial(find_event, store, index),
        called_tools=partial(called_tools, index),
        recorder=Recorder(
            settings,
            core.journal,
            core.redactor,
            clock,
            kept=kept,
            observers=observers,
            consequences=consequences,
        ),
    )
