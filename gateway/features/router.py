"""Every MCP method, over the catalog of all upstreams and built-in tools."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.auth.revocations import IsWithdrawn
from gateway.base.lockstep import in_lockstep
from gateway.catalog.builtin import BuiltinTools
from gateway.catalog.endpoints import Endpoints
from gateway.catalog.instructions import Instructions
from gateway.catalog.lists import Catalog
from gateway.catalog.resources import ResourceRoutes
from gateway.catalog.routes import upstream_routes
from gateway.catalog.search.index import ToolIndex
from gateway.catalog.search.terms import K1, B
from gateway.catalog.search.tool import ToolSearch
from gateway.catalog.toolsets import Toolsets
from gateway.features.activity import ActivityFeature
from gateway.features.approvals import ApprovalsFeature
from gateway.features.auth import AuthFeature
from gateway.features.connections import ConnectionsFeature
from gateway.features.core import Core
from gateway.features.feature import Feature
from gateway.features.policy import PolicyFeature
from gateway.features.upstreams import UpstreamsFeature
from gateway.pipeline.call import Steps
from gateway.pipeline.chain import Pipeline, pass_on
from gateway.pipeline.connect_requests import ConnectRequests
from gateway.pipeline.other_requests import OtherRequests
from gateway.pipeline.router import Router
from gateway.pipeline.task_methods import TaskMethods
from gateway.pipeline.tool_calls import ToolCalls
from gateway.search.index import SearchIndex
from gateway.store.reconciler import Unfinished

if TYPE_CHECKING:
    from gateway.search.embeddings import Embedder


@dataclass(kw_only=True)
class RouterFeature(Feature):
    router: Router
    tool_calls: ToolCalls
    catalog: Catalog
    endpoints: Endpoints
    toolsets: Toolsets
    resources: ResourceRoutes


async def open_router(
    core: Core,
    auth: AuthFeature,
    policy: PolicyFeature,
    upstreams: UpstreamsFeature,
    connections: ConnectionsFeature,
    activity: ActivityFeature,
    approvals: ApprovalsFeature,
    embedder: "Embedder | None",
    offered: Feature,
    admit: Steps,
    execute: Steps,
) -> RouterFeature:
    """`offered` has the tools and instructions of all other features."""
    registry, content, resources = upstreams.registry, upstreams.content, upstreams.resources
    index = ToolIndex(SearchIndex(embedder, K1, B))
    core.stack.push_async_callback(index.close)
    search = ToolSearch(index, registry, BuiltinTools(offered.tools), upstreams.visibility, policy.current)
    catalog = Catalog(
        core.settings.list_cache,
        registry,
        BuiltinTools([search.tool, *offered.tools]),
        upstreams.visibility,
        upstreams.apps,
        policy.current,
    )
    endpoints = Endpoints(core.settings, [tool.subject.upstream for tool in offered.tools if tool.governed])
    toolsets = Toolsets(core.settings, endpoints, catalog)
    # The two added here decide nothing. They yield to the event loop, for speed; see base/lockstep.py.
    steps = [in_lockstep(pass_on, and_after=True), *admit, in_lockstep(pass_on), *execute]
    tool_calls = ToolCalls(catalog, policy.current, content, Pipeline(steps), activity.recorder)
    tasks = TaskMethods(upstreams.tasks, approvals.as_task, registry, content, resources, policy.labels)
    instructions = Instructions(offered.instructions, core.settings.instructions)
    router = Router(
        catalog,
        policy.current,
        approvals.remind(tool_calls.call),
        OtherRequests(policy.current, policy.labels, policy.inspector),
        upstreams.forwarder,
        content,
        resources,
        tasks,
        instructions,
        search,
        ConnectRequests(registry, core.sealer, core.clock),
        upstreams.traced,
    )

    async def wind_up(is_withdrawn: IsWithdrawn) -> None:
        """In this order, since cancelling a task may take its person's connection."""
        try:
            await tasks.cancel_all(is_withdrawn)
        except Unfinished:
            await connections.remove_those_of_the_disabled()
            raise
        await connections.remove_those_of_the_disabled()

    return RouterFeature(
        routes=[
            *upstream_routes(catalog, policy.current, core.redactor, activity.called_tools),
            toolsets.route(),
        ],
        on_reload=[toolsets.use, lambda settings: instructions.use(settings.instructions)],
        jobs=[auth.on_withdrawal(wind_up)],
        router=router,
        tool_calls=tool_calls,
        catalog=catalog,
        endpoints=endpoints,
        toolsets=toolsets,
        resources=resources,
    )
